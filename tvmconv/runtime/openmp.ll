; Launchers that share PyTorch's OpenMP threads, and the table of addresses that Python reads.
; Follows pool.ll and scratch.ll in one module.

; PyTorch's functions, set by openmp.py. While @GOMP_parallel is null, our own pool does the work.
@GOMP_parallel = internal global ptr null
@omp_get_thread_num = internal global ptr null
@omp_get_num_threads = internal global ptr null
@omp_get_max_threads = internal global ptr null
@omp_in_parallel = internal global ptr null
@torch_get_num_threads = internal global ptr null
; A thread has an OpenMP team if word @team_word of its record under pthread key @team_key is set. -1: unknown.
@team_key = internal global i32 -1
@team_word = internal global i32 0
; Not 0 if the user has set the thread count.
@is_count_explicit = internal global i32 0

; In the order of native.py's Exports.
@exports = internal constant [18 x ptr] [
  ptr @launch_shared, ptr @launch_torch,
  ptr @tvmconv_alloc_workspace, ptr @tvmconv_free_workspace,
  ptr @tvmconv_set_num_threads, ptr @tvmconv_after_fork,
  ptr @tvmconv_count_cpus, ptr @tvmconv_read_cpu_quota, ptr @tvmconv_set_worker_affinity, ptr @is_count_explicit,
  ptr @GOMP_parallel, ptr @omp_get_thread_num, ptr @omp_get_num_threads, ptr @omp_get_max_threads,
  ptr @omp_in_parallel, ptr @torch_get_num_threads, ptr @team_key, ptr @team_word
]

; A TVM function that returns the table's address as an integer (type index 1).
define i32 @__tvm_ffi_exports(ptr %self, ptr %arguments, i32 %count, ptr %result) nounwind {
  store i64 1, ptr %result
  %value = getelementptr i64, ptr %result, i32 1
  store i64 ptrtoint (ptr @exports to i64), ptr %value
  ret i32 0
}

%Region = type {
  ptr,  ; 0: the task's function
  ptr,  ; 1: its data
  i32,  ; 2: the maximum number of tasks
  i32   ; 3: not 0 if a task failed
}

; Our thread count. OpenMP is slower to dispatch than our pool, so only a caller that already has a team uses it.
define internal i32 @launch_shared(ptr %task, ptr %data, i32 %ignored) nounwind {
  %thread_count = call i32 @tvmconv_get_num_threads()
  %has_team = call i1 @may_have_team()
  %status = call i32 @launch_on_openmp_or_pool(ptr %task, ptr %data, i32 %thread_count, i1 %has_team)
  ret i32 %status
}

define internal i32 @launch_torch(ptr %task, ptr %data, i32 %ignored) nounwind {
  %get_threads = load ptr, ptr @torch_get_num_threads
  %thread_count = call i32 %get_threads()
  %status = call i32 @launch_on_openmp_or_pool(ptr %task, ptr %data, i32 %thread_count, i1 true)
  ret i32 %status
}

define internal i1 @may_have_team() nounwind {
entry:
  %key = load atomic i32, ptr @team_key acquire, align 4
  %unknown = icmp eq i32 %key, -1
  br i1 %unknown, label %done, label %find_record
find_record:
  %record = call ptr @pthread_getspecific(i32 %key)
  %no_record = icmp eq ptr %record, null
  br i1 %no_record, label %done, label %find_team
find_team:
  %word = load i32, ptr @team_word
  %team.ptr = getelementptr ptr, ptr %record, i32 %word
  %team = load ptr, ptr %team.ptr
  %has_team = icmp ne ptr %team, null
  br label %done
done:
  %result = phi i1 [true, %entry], [false, %find_record], [%has_team, %find_team]
  ret i1 %result
}

define internal i32 @launch_on_openmp_or_pool(ptr %task, ptr %data, i32 %thread_count, i1 %prefer_openmp) nounwind {
  %region = alloca %Region
  %parallel = load atomic ptr, ptr @GOMP_parallel acquire, align 8
  %available = icmp ne ptr %parallel, null
  %is_parallel = icmp sgt i32 %thread_count, 1
  %can_use_openmp = and i1 %available, %is_parallel
  br i1 %can_use_openmp, label %check_nesting, label %pool
check_nesting:
  %in_parallel = load ptr, ptr @omp_in_parallel
  %nesting = call i32 %in_parallel()
  %nested = icmp ne i32 %nesting, 0
  br i1 %nested, label %serial, label %choose
choose:
  ; A PyTorch that is set to one thread has no workers that compete with ours.
  %get_max_threads = load ptr, ptr @omp_get_max_threads
  %torch_team_size = call i32 %get_max_threads()
  %has_workers = icmp sgt i32 %torch_team_size, 1
  %use_openmp = and i1 %prefer_openmp, %has_workers
  br i1 %use_openmp, label %openmp, label %pool
openmp:
  %with_task = insertvalue %Region zeroinitializer, ptr %task, 0
  %with_data = insertvalue %Region %with_task, ptr %data, 1
  %with_limit = insertvalue %Region %with_data, i32 %thread_count, 2
  store %Region %with_limit, ptr %region
  ; libgomp creates or destroys threads whenever the team size changes, so only an explicit count exceeds PyTorch's.
  %explicit = load atomic i32, ptr @is_count_explicit monotonic, align 4
  %may_grow = icmp ne i32 %explicit, 0
  %grown_team_size = call i32 @llvm.smax.i32(i32 %thread_count, i32 %torch_team_size)
  %team = select i1 %may_grow, i32 %grown_team_size, i32 %torch_team_size
  call void %parallel(ptr @run_team_member, ptr %region, i32 %team, i32 0)
  %status.ptr = getelementptr %Region, ptr %region, i32 0, i32 3
  %status = load i32, ptr %status.ptr
  ret i32 %status
serial:
  %serial_status = call i32 @run_task(ptr %task, ptr %data, i32 0, i32 1)
  ret i32 %serial_status
pool:
  %pool_status = call i32 @tvmconv_launch_on(ptr %task, ptr %data, i32 %thread_count)
  ret i32 %pool_status
}

; One thread of the team, which may be smaller than requested.
define internal void @run_team_member(ptr %region) nounwind {
  %get_thread_index = load ptr, ptr @omp_get_thread_num
  %get_team_size = load ptr, ptr @omp_get_num_threads
  %index = call i32 %get_thread_index()
  %team_size = call i32 %get_team_size()
  %limit.ptr = getelementptr %Region, ptr %region, i32 0, i32 2
  %limit = load i32, ptr %limit.ptr
  %count = call i32 @llvm.smin.i32(i32 %team_size, i32 %limit)
  %needed = icmp slt i32 %index, %count
  br i1 %needed, label %run, label %done
run:
  %data.ptr = getelementptr %Region, ptr %region, i32 0, i32 1
  %task = load ptr, ptr %region
  %data = load ptr, ptr %data.ptr
  %status = call i32 @run_task(ptr %task, ptr %data, i32 %index, i32 %count)
  %failed = icmp ne i32 %status, 0
  br i1 %failed, label %report, label %done
report:
  %status.ptr = getelementptr %Region, ptr %region, i32 0, i32 3
  store atomic i32 %status, ptr %status.ptr monotonic, align 4
  br label %done
done:
  ret void
}
