; Linked with each kernel. These definitions replace its weak ones, and bind_runtime(launch, alloc, free) sets them.

@__TVMBackendParallelLaunch = global ptr null
@__TVMBackendAllocWorkspace = global ptr null
@__TVMBackendFreeWorkspace = global ptr null

; TVMFFIAny, holding an address as an integer.
%Any = type { i64, ptr }

define i32 @__tvm_ffi_bind_runtime(ptr %self, ptr %arguments, i32 %count, ptr %result) nounwind {
  %launch.ptr = getelementptr %Any, ptr %arguments, i32 0, i32 1
  %alloc.ptr = getelementptr %Any, ptr %arguments, i32 1, i32 1
  %free.ptr = getelementptr %Any, ptr %arguments, i32 2, i32 1
  %launch = load ptr, ptr %launch.ptr
  %alloc = load ptr, ptr %alloc.ptr
  %free = load ptr, ptr %free.ptr
  store ptr %launch, ptr @__TVMBackendParallelLaunch
  store ptr %alloc, ptr @__TVMBackendAllocWorkspace
  store ptr %free, ptr @__TVMBackendFreeWorkspace
  ret i32 0
}
