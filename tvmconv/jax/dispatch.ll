; create_dispatcher(address) returns a function (slot, arguments...) that calls table[slot](arguments...).
; `address` is that of the table, an array of TVM FFI function handles, which the caller keeps alive.

; TVMFFIAny: a type index and padding, then an integer or a pointer.
%Any = type { i64, ptr }

declare i32 @TVMFFIFunctionCreate(ptr, ptr, ptr, ptr)
declare i32 @TVMFFIFunctionCall(ptr, ptr, i32, ptr)

define i32 @__tvm_ffi_create_dispatcher(ptr %self, ptr %arguments, i32 %count, ptr %result) nounwind {
  %address = load %Any, ptr %arguments
  %table = extractvalue %Any %address, 1
  store i64 68, ptr %result  ; kTVMFFIFunction
  %handle.pointer = getelementptr %Any, ptr %result, i32 0, i32 1
  %status = call i32 @TVMFFIFunctionCreate(ptr %table, ptr @dispatch, ptr null, ptr %handle.pointer)
  ret i32 %status
}

define internal i32 @dispatch(ptr %table, ptr %arguments, i32 %count, ptr %result) nounwind {
  %slot.pointer = getelementptr %Any, ptr %arguments, i32 0, i32 1
  %slot = load i64, ptr %slot.pointer
  %function.pointer = getelementptr ptr, ptr %table, i64 %slot
  %function = load ptr, ptr %function.pointer
  %tensors = getelementptr %Any, ptr %arguments, i32 1
  %tensor_count = sub i32 %count, 1
  %status = call i32 @TVMFFIFunctionCall(ptr %function, ptr %tensors, i32 %tensor_count, ptr %result)
  ret i32 %status
}
