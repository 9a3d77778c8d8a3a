; A process-wide pool of threads that runs the parallel loops of TVM kernels. For any Linux target, 32 or 64 bits.
;
;   int  tvmconv_launch(Task, void *data, int ignored);        the value for __TVMBackendParallelLaunch
;   int  tvmconv_launch_on(Task, void *data, int threads);
;   void tvmconv_set_num_threads(int);                          clamped to 1..1024; starts as 1
;   int  tvmconv_get_num_threads(void);
;   void tvmconv_after_fork(void);                              to be called in a forked child
;   void tvmconv_add_warm_up_calls(int);                        1 before a warm-up call, and -1 after it
;
; The caller runs task 0 and posts task t to worker t, so that a worker reads the same data in every call.
; The first thread to claim a posted task runs it, so the caller never waits for a worker that has not started.
; In a warm-up call the caller claims none, so that each worker allocates all the scratch memory that it will need.
; Linux may queue a worker behind the caller for many milliseconds while another CPU idles. Such a worker migrates.
; Sleeping workers are woken as a binary tree, so that the caller signals at most two.
; A task runs in the caller's floating-point mode, so that its bits do not depend on the thread that ran it.
; Shares a module with cpus.ll, and with x86.ll, aarch64.ll or arm.ll.

; TVM's TVMParallelGroupEnv: a barrier, which our kernels do not use, and the number of tasks.
%Group = type { ptr, i32 }

; Four cache lines, so that a spinning worker shares its line with no other worker.
%Worker = type {
  [64 x i8],  ; 0: a %Mailbox
  [64 x i8],  ; 1: pthread_cond_t
  [64 x i8],  ; 2: pthread_mutex_t
  i32,        ; 3: 1 while asleep
  i32,        ; 4: its task's index
  [56 x i8]
}
%Mailbox = type {
  i32,  ; 0: state: 0 idle, 1 posted, 2 running
  i32,  ; 1: the number of tasks
  ptr,  ; 2: the task's function
  ptr,  ; 3: its data
  i32,  ; 4: its status, once run
  i32,  ; 5: the caller's floating-point mode
  i32   ; 6: the CPU of a caller that found this worker late, plus 1, or 0
}

@workers = internal global [1024 x %Worker] zeroinitializer, align 128  ; entry 0 is unused: task 0 is the caller's
@thread_count = internal global i32 1
@worker_count = internal global i32 0  ; workers 1 to @worker_count exist; guarded by @busy
@busy = internal global i32 0, align 128
@warm_up_call_count = internal global i32 0
@min_spin_nanoseconds = internal constant i64 50000
@max_spin_nanoseconds = internal constant i64 1000000

declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_detach(ptr)
declare i32 @pthread_mutex_init(ptr, ptr)
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare i32 @pthread_cond_init(ptr, ptr)
declare i32 @pthread_cond_wait(ptr, ptr)
declare i32 @pthread_cond_signal(ptr)
declare i32 @pthread_sigmask(i32, ptr, ptr)
declare i32 @sigfillset(ptr)
declare i32 @sched_yield()
declare i32 @sched_getcpu()
declare i32 @clock_gettime(i32, ptr)

define void @tvmconv_set_num_threads(i32 %requested) nounwind {
  %positive = call i32 @llvm.smax.i32(i32 %requested, i32 1)
  %count = call i32 @llvm.smin.i32(i32 %positive, i32 1024)
  store atomic i32 %count, ptr @thread_count monotonic, align 4
  ret void
}

define i32 @tvmconv_get_num_threads() nounwind {
  %count = load atomic i32, ptr @thread_count monotonic, align 4
  ret i32 %count
}

define void @tvmconv_add_warm_up_calls(i32 %change) nounwind {
  atomicrmw add ptr @warm_up_call_count, i32 %change monotonic
  ret void
}

; The child has none of the workers, nor the thread that may have held the pool.
define void @tvmconv_after_fork() nounwind {
  store i32 0, ptr @worker_count
  store i32 0, ptr @warm_up_call_count
  store atomic i32 0, ptr @busy release, align 4
  ret void
}

define i32 @tvmconv_launch(ptr %task, ptr %data, i32 %ignored) nounwind {
  %thread_count = call i32 @tvmconv_get_num_threads()
  %status = call i32 @tvmconv_launch_on(ptr %task, ptr %data, i32 %thread_count)
  ret i32 %status
}

; Returns 0 if every task did. A caller that finds the pool busy does all its work as one task.
define i32 @tvmconv_launch_on(ptr %task, ptr %data, i32 %thread_count) nounwind {
  %is_parallel = icmp sgt i32 %thread_count, 1
  br i1 %is_parallel, label %acquire, label %serial
acquire:
  %was_busy = atomicrmw xchg ptr @busy, i32 1 acquire
  %acquired = icmp eq i32 %was_busy, 0
  br i1 %acquired, label %parallel, label %serial
parallel:
  %capped = call i32 @llvm.smin.i32(i32 %thread_count, i32 1024)
  %count = call i32 @grow_pool(i32 %capped)
  call void @post_tasks(ptr %task, ptr %data, i32 %count)
  call void @wake_children(i32 0, i32 %count)
  %first = call i32 @run_task(ptr %task, ptr %data, i32 0, i32 %count)
  call void @run_unclaimed_tasks(i32 %count)
  %worker_status = call i32 @join_workers(i32 %count)
  store atomic i32 0, ptr @busy release, align 4
  %status = or i32 %first, %worker_status
  ret i32 %status
serial:
  %serial_status = call i32 @run_task(ptr %task, ptr %data, i32 0, i32 1)
  ret i32 %serial_status
}

define internal i32 @run_task(ptr %task, ptr %data, i32 %index, i32 %count) nounwind {
  %group = alloca %Group
  %value = insertvalue %Group zeroinitializer, i32 %count, 1
  store %Group %value, ptr %group
  %status = call i32 %task(i32 %index, ptr %group, ptr %data)
  ret i32 %status
}

; ---- The caller's side ----

; Starts the missing workers. Returns the threads to use: fewer than %requested if pthread_create fails.
define internal i32 @grow_pool(i32 %requested) nounwind {
  br label %check
check:
  %last = load i32, ptr @worker_count
  %next = add i32 %last, 1
  %enough = icmp sge i32 %next, %requested
  br i1 %enough, label %done, label %start
start:
  %running = call i1 @start_worker(i32 %next)
  br i1 %running, label %record, label %failed
record:
  store i32 %next, ptr @worker_count
  br label %check
failed:
  ret i32 %next
done:
  ret i32 %requested
}

define internal i1 @start_worker(i32 %index) nounwind {
  %thread = alloca ptr
  %all_signals = alloca [16 x i64]
  %caller_signals = alloca [16 x i64]
  %worker = getelementptr %Worker, ptr @workers, i32 %index
  %condition = getelementptr %Worker, ptr %worker, i32 0, i32 1
  %mutex = getelementptr %Worker, ptr %worker, i32 0, i32 2
  %asleep = getelementptr %Worker, ptr %worker, i32 0, i32 3
  %index.ptr = getelementptr %Worker, ptr %worker, i32 0, i32 4
  store i32 0, ptr %worker
  store i32 0, ptr %asleep
  store i32 %index, ptr %index.ptr
  call i32 @pthread_cond_init(ptr %condition, ptr null)
  call i32 @pthread_mutex_init(ptr %mutex, ptr null)
  ; The worker inherits a full mask (2 is SIG_SETMASK), which leaves signals to the application's threads.
  call i32 @sigfillset(ptr %all_signals)
  call i32 @pthread_sigmask(i32 2, ptr %all_signals, ptr %caller_signals)
  %error = call i32 @pthread_create(ptr %thread, ptr null, ptr @run_worker, ptr %worker)
  call i32 @pthread_sigmask(i32 2, ptr %caller_signals, ptr null)
  %running = icmp eq i32 %error, 0
  br i1 %running, label %detach, label %done
detach:
  %handle = load ptr, ptr %thread
  call void @apply_worker_affinity(ptr %handle)
  call i32 @pthread_detach(ptr %handle)
  br label %done
done:
  ret i1 %running
}

; Last to first, so that a worker that sees its own task knows that its children have theirs.
define internal void @post_tasks(ptr %task, ptr %data, i32 %count) nounwind {
entry:
  %mode = call i32 @get_float_mode()
  br label %check
check:
  %previous = phi i32 [%count, %entry], [%index, %post]
  %index = sub i32 %previous, 1
  %more = icmp sgt i32 %index, 0
  br i1 %more, label %post, label %done
post:
  %worker = getelementptr %Worker, ptr @workers, i32 %index
  %count.ptr = getelementptr %Mailbox, ptr %worker, i32 0, i32 1
  %task.ptr = getelementptr %Mailbox, ptr %worker, i32 0, i32 2
  %data.ptr = getelementptr %Mailbox, ptr %worker, i32 0, i32 3
  %mode.ptr = getelementptr %Mailbox, ptr %worker, i32 0, i32 5
  store i32 %mode, ptr %mode.ptr
  store atomic i32 %count, ptr %count.ptr monotonic, align 4
  store ptr %task, ptr %task.ptr
  store ptr %data, ptr %data.ptr
  store atomic i32 1, ptr %worker release, align 4
  br label %check
done:
  ret void
}

define internal void @run_unclaimed_tasks(i32 %count) nounwind {
entry:
  %warm_up_call_count = load atomic i32, ptr @warm_up_call_count monotonic, align 4
  %is_warm_up = icmp sgt i32 %warm_up_call_count, 0
  br label %check
check:
  %index = phi i32 [1, %entry], [%next, %inspect], [%next, %claim], [%next, %wake]
  %next = add i32 %index, 1
  %more = icmp slt i32 %index, %count
  br i1 %more, label %inspect, label %done
inspect:
  %worker = getelementptr %Worker, ptr @workers, i32 %index
  %state = load atomic i32, ptr %worker monotonic, align 4
  %posted = icmp eq i32 %state, 1
  br i1 %posted, label %unclaimed, label %check
unclaimed:
  br i1 %is_warm_up, label %wake, label %claim
wake:
  ; Its parent may have woken it for an earlier task only.
  %previous = sub i32 %index, 1
  %parent = lshr i32 %previous, 1
  call void @wake_children(i32 %parent, i32 %count)
  br label %check
claim:
  call void @report_caller_cpu(ptr %worker)
  call void @claim_and_run_task(ptr %worker, i32 %index)
  br label %check
done:
  ret void
}

; Waits for the tasks that workers are running, and returns their combined status.
define internal i32 @join_workers(i32 %count) nounwind {
entry:
  br label %check
check:
  %index = phi i32 [1, %entry], [%next, %collect]
  %status = phi i32 [0, %entry], [%combined, %collect]
  %worker = getelementptr %Worker, ptr @workers, i32 %index
  %more = icmp slt i32 %index, %count
  br i1 %more, label %wait, label %done
wait:
  %finished = call i1 @poll_state(ptr %worker, i32 0)
  br i1 %finished, label %collect, label %report
report:
  call void @report_caller_cpu(ptr %worker)
  br label %wait
collect:
  %status.ptr = getelementptr %Mailbox, ptr %worker, i32 0, i32 4
  %task_status = load i32, ptr %status.ptr
  %combined = or i32 %status, %task_status
  %next = add i32 %index, 1
  br label %check
done:
  ret i32 %status
}

define internal void @report_caller_cpu(ptr %worker) nounwind {
  %cpu = call i32 @sched_getcpu()
  %report = add i32 %cpu, 1
  %report.ptr = getelementptr %Mailbox, ptr %worker, i32 0, i32 6
  store atomic i32 %report, ptr %report.ptr monotonic, align 4
  ret void
}

; ---- Both sides ----

; The children of task t are 2t + 1 and 2t + 2. With the fence, either we see a child asleep or it sees its task.
define internal void @wake_children(i32 %parent, i32 %count) nounwind {
entry:
  fence seq_cst
  %doubled = shl i32 %parent, 1
  %first = add i32 %doubled, 1
  %children_end = add i32 %doubled, 3
  %stop = call i32 @llvm.smin.i32(i32 %children_end, i32 %count)
  br label %check
check:
  %index = phi i32 [%first, %entry], [%next, %inspect], [%next, %wake]
  %next = add i32 %index, 1
  %more = icmp slt i32 %index, %stop
  br i1 %more, label %inspect, label %done
inspect:
  %asleep = getelementptr %Worker, ptr @workers, i32 %index, i32 3
  %flag = load atomic i32, ptr %asleep monotonic, align 4
  %awake = icmp eq i32 %flag, 0
  br i1 %awake, label %check, label %wake
wake:
  %condition = getelementptr %Worker, ptr @workers, i32 %index, i32 1
  %mutex = getelementptr %Worker, ptr @workers, i32 %index, i32 2
  call i32 @pthread_mutex_lock(ptr %mutex)
  store atomic i32 0, ptr %asleep monotonic, align 4
  call i32 @pthread_mutex_unlock(ptr %mutex)
  call i32 @pthread_cond_signal(ptr %condition)
  br label %check
done:
  ret void
}

define internal void @claim_and_run_task(ptr %worker, i32 %index) nounwind {
  %claim = cmpxchg ptr %worker, i32 1, i32 2 acquire monotonic
  %claimed = extractvalue { i32, i1 } %claim, 1
  br i1 %claimed, label %run, label %done
run:
  %count.ptr = getelementptr %Mailbox, ptr %worker, i32 0, i32 1
  %task.ptr = getelementptr %Mailbox, ptr %worker, i32 0, i32 2
  %data.ptr = getelementptr %Mailbox, ptr %worker, i32 0, i32 3
  %status.ptr = getelementptr %Mailbox, ptr %worker, i32 0, i32 4
  %mode.ptr = getelementptr %Mailbox, ptr %worker, i32 0, i32 5
  %mode = load i32, ptr %mode.ptr
  call void @set_float_mode(i32 %mode)
  %count = load i32, ptr %count.ptr
  %task = load ptr, ptr %task.ptr
  %data = load ptr, ptr %data.ptr
  %status = call i32 @run_task(ptr %task, ptr %data, i32 %index, i32 %count)
  store i32 %status, ptr %status.ptr
  store atomic i32 0, ptr %worker release, align 4
  br label %done
done:
  ret void
}

; Polls a worker's state up to 1024 times, and returns whether it became %expected.
; If not, it first yields the core to other threads, such as those of a BLAS.
define internal i1 @poll_state(ptr %worker, i32 %expected) nounwind {
entry:
  br label %poll
poll:
  %poll_count = phi i32 [1, %entry], [%next, %pause]
  %state = load atomic i32, ptr %worker acquire, align 4
  %reached = icmp eq i32 %state, %expected
  br i1 %reached, label %done, label %pause
pause:
  call void @pause_cpu()
  %next = add i32 %poll_count, 1
  %more = icmp ult i32 %poll_count, 1024
  br i1 %more, label %poll, label %yield
yield:
  call i32 @sched_yield()
  br label %done
done:
  ret i1 %reached
}

; ---- The worker's side ----

; An idle worker spins for %timeout nanoseconds, then sleeps. Back-to-back tasks never read the clock.
define internal ptr @run_worker(ptr %worker) nounwind {
entry:
  %index.ptr = getelementptr %Worker, ptr %worker, i32 0, i32 4
  %index = load i32, ptr %index.ptr
  %initial_timeout = load i64, ptr @max_spin_nanoseconds
  br label %wait
wait:
  %timeout = phi i64 [%initial_timeout, %entry], [%timeout, %run], [%next_timeout, %sleep]
  %posted = call i1 @poll_state(ptr %worker, i32 1)
  br i1 %posted, label %run, label %start_timer
start_timer:
  %idle_start = call i64 @read_clock()
  %deadline = add i64 %idle_start, %timeout
  br label %spin
spin:
  %posted_later = call i1 @poll_state(ptr %worker, i32 1)
  br i1 %posted_later, label %run, label %check_deadline
check_deadline:
  call void @leave_caller_cpu(ptr %worker)
  %now = call i64 @read_clock()
  %expired = icmp sge i64 %now, %deadline
  br i1 %expired, label %sleep, label %spin
sleep:
  call void @sleep_until_woken(ptr %worker)
  %idle_end = call i64 @read_clock()
  %idle_time = sub i64 %idle_end, %idle_start
  %next_timeout = call i64 @adapt_spin_timeout(i64 %timeout, i64 %idle_time)
  br label %wait
run:
  call void @leave_caller_cpu(ptr %worker)
  %count.ptr = getelementptr %Mailbox, ptr %worker, i32 0, i32 1
  %count = load atomic i32, ptr %count.ptr monotonic, align 4
  call void @wake_children(i32 %index, i32 %count)
  call void @claim_and_run_task(ptr %worker, i32 %index)
  br label %wait
}

define internal void @leave_caller_cpu(ptr %worker) nounwind {
  %report.ptr = getelementptr %Mailbox, ptr %worker, i32 0, i32 6
  %report = load atomic i32, ptr %report.ptr monotonic, align 4
  %is_reported = icmp ne i32 %report, 0
  br i1 %is_reported, label %compare, label %done
compare:
  store atomic i32 0, ptr %report.ptr monotonic, align 4
  %caller_cpu = sub i32 %report, 1
  %cpu = call i32 @sched_getcpu()
  %is_shared = icmp eq i32 %cpu, %caller_cpu
  br i1 %is_shared, label %migrate, label %done
migrate:
  call void @migrate_from_cpu(i32 %cpu)
  br label %done
done:
  ret void
}

; After a sleep that a longer spin would have avoided, returns twice %idle_time. Otherwise halves %timeout.
define internal i64 @adapt_spin_timeout(i64 %timeout, i64 %idle_time) nounwind {
  %min = load i64, ptr @min_spin_nanoseconds
  %max = load i64, ptr @max_spin_nanoseconds
  %avoidable = icmp sle i64 %idle_time, %max
  %increased = shl i64 %idle_time, 1
  %decreased = lshr i64 %timeout, 1
  %unclamped = select i1 %avoidable, i64 %increased, i64 %decreased
  %capped = call i64 @llvm.smin.i64(i64 %unclamped, i64 %max)
  %clamped = call i64 @llvm.smax.i64(i64 %capped, i64 %min)
  ret i64 %clamped
}

; Returns CLOCK_MONOTONIC in nanoseconds. Both fields of this symbol's timespec are as wide as a pointer.
define internal i64 @read_clock() nounwind {
  %time.ptr = alloca { ptr, ptr }
  call i32 @clock_gettime(i32 1, ptr %time.ptr)
  %time = load { ptr, ptr }, ptr %time.ptr
  %seconds.field = extractvalue { ptr, ptr } %time, 0
  %nanoseconds.field = extractvalue { ptr, ptr } %time, 1
  %seconds = ptrtoint ptr %seconds.field to i64
  %nanoseconds = ptrtoint ptr %nanoseconds.field to i64
  %scaled = mul i64 %seconds, 1000000000
  %sum = add i64 %scaled, %nanoseconds
  ret i64 %sum
}

define internal void @sleep_until_woken(ptr %worker) nounwind {
  %condition = getelementptr %Worker, ptr %worker, i32 0, i32 1
  %mutex = getelementptr %Worker, ptr %worker, i32 0, i32 2
  %asleep = getelementptr %Worker, ptr %worker, i32 0, i32 3
  call i32 @pthread_mutex_lock(ptr %mutex)
  store atomic i32 1, ptr %asleep monotonic, align 4
  fence seq_cst
  %state = load atomic i32, ptr %worker monotonic, align 4
  %posted = icmp eq i32 %state, 1
  br i1 %posted, label %done, label %wait
wait:
  call i32 @pthread_cond_wait(ptr %condition, ptr %mutex)
  %flag = load atomic i32, ptr %asleep monotonic, align 4
  %woken = icmp eq i32 %flag, 0
  br i1 %woken, label %done, label %wait
done:
  store atomic i32 0, ptr %asleep monotonic, align 4
  call i32 @pthread_mutex_unlock(ptr %mutex)
  ret void
}
