; As x86.ll, for 64-bit ARM.

define internal void @pause_cpu() nounwind {
  call void asm sideeffect "yield", ""()
  ret void
}

define internal i32 @get_float_mode() nounwind {
  %register = call i64 @llvm.aarch64.get.fpcr()
  %mode = trunc i64 %register to i32
  ret i32 %mode
}

define internal void @set_float_mode(i32 %mode) nounwind {
  %register = zext i32 %mode to i64
  call void @llvm.aarch64.set.fpcr(i64 %register)
  ret void
}
