; The x86-64 instructions that pool.ll needs: the spin-loop hint, and access to the floating-point mode.

define internal void @pause_cpu() nounwind {
  call void asm sideeffect "pause", ""()
  ret void
}

define internal i32 @get_float_mode() nounwind {
  %register = alloca i32
  call void @llvm.x86.sse.stmxcsr(ptr %register)
  %mode = load i32, ptr %register
  ret i32 %mode
}

define internal void @set_float_mode(i32 %mode) nounwind {
  %register = alloca i32
  store i32 %mode, ptr %register
  call void @llvm.x86.sse.ldmxcsr(ptr %register)
  ret void
}
