; As x86.ll, for 32-bit ARM.

define internal void @pause_cpu() nounwind {
  call void asm sideeffect "yield", ""()
  ret void
}

define internal i32 @get_float_mode() nounwind {
  %mode = call i32 @llvm.arm.get.fpscr()
  ret i32 %mode
}

define internal void @set_float_mode(i32 %mode) nounwind {
  call void @llvm.arm.set.fpscr(i32 %mode)
  ret void
}
