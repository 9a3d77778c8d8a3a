; Shares a module with the pool and the scratch allocator, for a board that has only TVM's RPC server.
; start(threads) sets the thread count. launch, alloc and free return the addresses that bindings.ll takes.

; TVMFFIAny, holding an integer, whose type index is 1.
%Integer = type { i64, i64 }

define internal i32 @return_address(ptr %result, ptr %function) nounwind {
  %address = ptrtoint ptr %function to i64
  %any = insertvalue %Integer { i64 1, i64 0 }, i64 %address, 1
  store %Integer %any, ptr %result
  ret i32 0
}

define i32 @__tvm_ffi_start(ptr %self, ptr %arguments, i32 %count, ptr %result) nounwind {
  %any = load %Integer, ptr %arguments
  %wide = extractvalue %Integer %any, 1
  %thread_count = trunc i64 %wide to i32
  call void @tvmconv_set_num_threads(i32 %thread_count)
  ret i32 0
}

define i32 @__tvm_ffi_launch(ptr %self, ptr %arguments, i32 %count, ptr %result) nounwind {
  %status = call i32 @return_address(ptr %result, ptr @tvmconv_launch)
  ret i32 %status
}

define i32 @__tvm_ffi_alloc(ptr %self, ptr %arguments, i32 %count, ptr %result) nounwind {
  %status = call i32 @return_address(ptr %result, ptr @tvmconv_alloc_workspace)
  ret i32 %status
}

define i32 @__tvm_ffi_free(ptr %self, ptr %arguments, i32 %count, ptr %result) nounwind {
  %status = call i32 @return_address(ptr %result, ptr @tvmconv_free_workspace)
  ret i32 %status
}

; Returns the default thread count.
define i32 @__tvm_ffi_cpus(ptr %self, ptr %arguments, i32 %count, ptr %result) nounwind {
  %cpu_count = call i32 @tvmconv_count_cpus()
  %wide = zext i32 %cpu_count to i64
  %any = insertvalue %Integer { i64 1, i64 0 }, i64 %wide, 1
  store %Integer %any, ptr %result
  ret i32 0
}
