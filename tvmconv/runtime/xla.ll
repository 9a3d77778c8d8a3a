; adapt(kernel) returns a function for XLA to call instead of the kernel. The caller keeps the kernel alive.
;
; - It passes bfloat16 tensors to the kernel as uint16. A bitcast in the XLA program would copy them.
; - It runs the kernel in the default floating-point environment. XLA's threads flush subnormals to zero, which
;   would give different bits from the same kernel called from NumPy.

; TVMFFIAny, holding an object or a DLTensor.
%Any = type { i64, ptr }
; The start of a DLTensor: data, device type, device index, rank, and the dtype's code.
%Tensor = type { ptr, i32, i32, i32, i8 }

declare i32 @TVMFFIFunctionCreate(ptr, ptr, ptr, ptr)
declare i32 @TVMFFIFunctionCall(ptr, ptr, i32, ptr)
declare i32 @fegetenv(ptr)
declare i32 @fesetenv(ptr)

define i32 @__tvm_ffi_adapt(ptr %self, ptr %arguments, i32 %count, ptr %result) nounwind {
  %argument = load %Any, ptr %arguments
  %kernel = extractvalue %Any %argument, 1
  store %Any %argument, ptr %result  ; For its type; the next call replaces its object.
  %function.ptr = getelementptr %Any, ptr %result, i32 0, i32 1
  %status = call i32 @TVMFFIFunctionCreate(ptr %kernel, ptr @call_kernel, ptr null, ptr %function.ptr)
  ret i32 %status
}

; Every argument is a DLTensor that jax-tvm-ffi has filled in for this call alone.
define internal i32 @call_kernel(ptr %kernel, ptr %arguments, i32 %count, ptr %result) nounwind {
entry:
  %environment = alloca [8 x i64]
  br label %check
check:
  %index = phi i32 [0, %entry], [%next, %retype]
  %more = icmp slt i32 %index, %count
  br i1 %more, label %retype, label %run
retype:
  %tensor.ptr = getelementptr %Any, ptr %arguments, i32 %index, i32 1
  %tensor = load ptr, ptr %tensor.ptr
  %code.ptr = getelementptr %Tensor, ptr %tensor, i32 0, i32 4
  %code = load i8, ptr %code.ptr
  %is_bfloat = icmp eq i8 %code, 4  ; kDLBfloat
  %new_code = select i1 %is_bfloat, i8 1, i8 %code  ; kDLUInt
  store i8 %new_code, ptr %code.ptr
  %next = add i32 %index, 1
  br label %check
run:
  call i32 @fegetenv(ptr %environment)
  call i32 @fesetenv(ptr inttoptr (i64 -1 to ptr))  ; FE_DFL_ENV
  %status = call i32 @TVMFFIFunctionCall(ptr %kernel, ptr %arguments, i32 %count, ptr %result)
  call i32 @fesetenv(ptr %environment)
  ret i32 %status
}
