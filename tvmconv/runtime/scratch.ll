; Scratch memory for kernels: the values for __TVMBackendAllocWorkspace and __TVMBackendFreeWorkspace.
;
; Each thread keeps the blocks that it has freed on a stack, and replaces the top one when it is too small.
; So a repeated call touches no new page, and a thread caches no more blocks than a kernel has used at once.
; A size_t is passed as a ptr, which has its width on every target.

; The header of a block. The kernel's memory starts 64 bytes after it.
%Block = type {
  ptr,  ; 0: the block below it on the stack
  i64   ; 1: its capacity in bytes
}

@stack_key = internal global i32 -1  ; a pthread_key_t; stays invalid, and no block is kept, if pthread_key_create fails
@stack_key_once = internal global i32 0

declare i32 @pthread_once(ptr, ptr)
declare i32 @pthread_key_create(ptr, ptr)
declare ptr @pthread_getspecific(i32)
declare i32 @pthread_setspecific(i32, ptr)
declare i32 @posix_memalign(ptr, ptr, ptr)
declare void @free(ptr)

; Returns memory aligned to 64 bytes, or null.
define ptr @tvmconv_alloc_workspace(i32 %device_type, i32 %device, i64 %bytes, i32 %type_code, i32 %bits) nounwind {
  call i32 @pthread_once(ptr @stack_key_once, ptr @create_stack_key)
  %key = load i32, ptr @stack_key
  %top = call ptr @pthread_getspecific(i32 %key)
  %empty = icmp eq ptr %top, null
  br i1 %empty, label %allocate, label %pop
pop:
  %next_block = load ptr, ptr %top
  call i32 @pthread_setspecific(i32 %key, ptr %next_block)
  %capacity.ptr = getelementptr %Block, ptr %top, i32 0, i32 1
  %capacity = load i64, ptr %capacity.ptr
  %fits = icmp ule i64 %bytes, %capacity
  br i1 %fits, label %reuse, label %discard
reuse:
  %reused = getelementptr i8, ptr %top, i32 64
  ret ptr %reused
discard:
  call void @free(ptr %top)
  br label %allocate
allocate:
  %allocated = call ptr @allocate_block(i64 %bytes)
  ret ptr %allocated
}

; Blocks of over 64 MiB are freed, not cached.
define i32 @tvmconv_free_workspace(i32 %device_type, i32 %device, ptr %memory) nounwind {
  %block = getelementptr i8, ptr %memory, i32 -64
  %capacity.ptr = getelementptr %Block, ptr %block, i32 0, i32 1
  %capacity = load i64, ptr %capacity.ptr
  %oversized = icmp ugt i64 %capacity, 67108864
  br i1 %oversized, label %discard, label %push
push:
  %key = load i32, ptr @stack_key
  %top = call ptr @pthread_getspecific(i32 %key)
  store ptr %top, ptr %block
  %error = call i32 @pthread_setspecific(i32 %key, ptr %block)
  %cached = icmp eq i32 %error, 0
  br i1 %cached, label %done, label %discard
discard:
  call void @free(ptr %block)
  br label %done
done:
  ret i32 0
}

define internal ptr @allocate_block(i64 %bytes) nounwind {
  %block.ptr = alloca ptr
  %block_bytes = add i64 %bytes, 64
  %size = inttoptr i64 %block_bytes to ptr
  %size.wide = ptrtoint ptr %size to i64
  %representable = icmp ugt i64 %size.wide, %bytes
  %exact = icmp eq i64 %size.wide, %block_bytes
  %valid = and i1 %representable, %exact
  br i1 %valid, label %allocate, label %failed
allocate:
  %error = call i32 @posix_memalign(ptr %block.ptr, ptr inttoptr (i32 64 to ptr), ptr %size)
  %allocated = icmp eq i32 %error, 0
  br i1 %allocated, label %initialize, label %failed
initialize:
  %block = load ptr, ptr %block.ptr
  %capacity.ptr = getelementptr %Block, ptr %block, i32 0, i32 1
  store i64 %bytes, ptr %capacity.ptr
  %memory = getelementptr i8, ptr %block, i32 64
  ret ptr %memory
failed:
  ret ptr null
}

define internal void @create_stack_key() nounwind {
  call i32 @pthread_key_create(ptr @stack_key, ptr @free_stack)
  ret void
}

; Runs when a thread with cached blocks exits.
define internal void @free_stack(ptr %top) nounwind {
entry:
  br label %release
release:
  %block = phi ptr [%top, %entry], [%next_block, %release]
  %next_block = load ptr, ptr %block
  call void @free(ptr %block)
  %last = icmp eq ptr %next_block, null
  br i1 %last, label %done, label %release
done:
  ret void
}
