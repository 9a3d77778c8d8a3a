; The CPUs that the pool may use: the affinity mask, and the CPU quota of the process's cgroup.
;
;   int  tvmconv_count_cpus(void);                         the default thread count
;   int  tvmconv_read_cpu_quota(const char *root);         root is the prefix of /proc and /sys
;   void tvmconv_set_worker_affinity(const cpu_set_t *);   to be called before the first launch
;
; A size_t is passed as a ptr, which has its width on every target.

; A cpu_set_t. While it is empty, a worker inherits the mask of the thread that starts it.
@worker_affinity = internal global [128 x i8] zeroinitializer, align 16

@empty_string = internal constant [1 x i8] zeroinitializer
@read_mode = internal constant [3 x i8] c"re\00"
@path_format = internal constant [9 x i8] c"%s%s%s%s\00"
@membership_file = internal constant [18 x i8] c"/proc/self/cgroup\00"
@v2_line_format = internal constant [13 x i8] c"0::%4095[^\0A]\00"
@v1_line_format = internal constant [23 x i8] c"%*d:%255[^:]:%4095[^\0A]\00"
@controllers_format = internal constant [5 x i8] c",%s,\00"
@cpu_controller = internal constant [6 x i8] c",cpu,\00"
@v2_mount = internal constant [15 x i8] c"/sys/fs/cgroup\00"
@v1_mount = internal constant [19 x i8] c"/sys/fs/cgroup/cpu\00"
@v2_quota_file = internal constant [9 x i8] c"/cpu.max\00"
@v1_quota_file = internal constant [18 x i8] c"/cpu.cfs_quota_us\00"
@v1_period_file = internal constant [19 x i8] c"/cpu.cfs_period_us\00"
@first_field_format = internal constant [4 x i8] c"%lf\00"
@second_field_format = internal constant [8 x i8] c"%*s %lf\00"

declare i32 @sched_getaffinity(i32, ptr, ptr)
declare i32 @sched_setaffinity(i32, ptr, ptr)
declare i32 @pthread_setaffinity_np(ptr, ptr, ptr)
declare i32 @__sched_cpucount(ptr, ptr)
declare ptr @fopen(ptr, ptr)
declare i32 @fclose(ptr)
declare ptr @fgets(ptr, i32, ptr)
declare i32 @fscanf(ptr, ptr, ...)
declare i32 @sscanf(ptr, ptr, ...)
declare i32 @snprintf(ptr, ptr, ptr, ...)
declare ptr @strrchr(ptr, i32)
declare ptr @strstr(ptr, ptr)

; ---- Affinity ----

define void @tvmconv_set_worker_affinity(ptr %mask) nounwind {
  call void @llvm.memcpy.p0.p0.i32(ptr @worker_affinity, ptr %mask, i32 128, i1 false)
  ret void
}

; The call fails and changes nothing if the mask is empty.
define internal void @apply_worker_affinity(ptr %thread) nounwind {
  call i32 @pthread_setaffinity_np(ptr %thread, ptr inttoptr (i32 128 to ptr), ptr @worker_affinity)
  ret void
}

; Moves the calling thread to another CPU of its mask, if there is one, and leaves the mask as it was.
define internal void @migrate_from_cpu(i32 %cpu) nounwind {
  %mask = alloca [16 x i64]
  %status = call i32 @sched_getaffinity(i32 0, ptr inttoptr (i32 128 to ptr), ptr %mask)
  %has_mask = icmp eq i32 %status, 0
  br i1 %has_mask, label %migrate, label %done
migrate:
  %byte_index = lshr i32 %cpu, 3
  %byte.ptr = getelementptr i8, ptr %mask, i32 %byte_index
  %byte = load i8, ptr %byte.ptr
  %low_bits = trunc i32 %cpu to i8
  %cleared_bit = call i8 @llvm.fshl.i8(i8 -2, i8 -2, i8 %low_bits)
  %other_cpus = and i8 %byte, %cleared_bit
  store i8 %other_cpus, ptr %byte.ptr
  call i32 @sched_setaffinity(i32 0, ptr inttoptr (i32 128 to ptr), ptr %mask)
  store i8 %byte, ptr %byte.ptr
  call i32 @sched_setaffinity(i32 0, ptr inttoptr (i32 128 to ptr), ptr %mask)
  br label %done
done:
  ret void
}

; Returns the number of CPUs in the workers' mask, at most the quota and at least 1.
define i32 @tvmconv_count_cpus() nounwind {
  %caller_affinity = alloca [16 x i64]
  store [16 x i64] zeroinitializer, ptr %caller_affinity
  call i32 @sched_getaffinity(i32 0, ptr inttoptr (i32 128 to ptr), ptr %caller_affinity)
  %caller_count = call i32 @__sched_cpucount(ptr inttoptr (i32 128 to ptr), ptr %caller_affinity)
  %worker_count = call i32 @__sched_cpucount(ptr inttoptr (i32 128 to ptr), ptr @worker_affinity)
  %inherits = icmp eq i32 %worker_count, 0
  %mask_count = select i1 %inherits, i32 %caller_count, i32 %worker_count
  %quota = call i32 @tvmconv_read_cpu_quota(ptr @empty_string)
  %capped = call i32 @llvm.smin.i32(i32 %mask_count, i32 %quota)
  %count = call i32 @llvm.smax.i32(i32 %capped, i32 1)
  ret i32 %count
}

; ---- The cgroup quota. Each function returns whole CPUs, rounded up, or INT_MAX if there is no quota. ----

; Each line of /proc/self/cgroup is "0::path" in cgroup v2, and "id:controllers:path" in v1.
define i32 @tvmconv_read_cpu_quota(ptr %root) nounwind {
entry:
  %line = alloca [4096 x i8]
  %group = alloca [4096 x i8]
  %controllers = alloca [256 x i8]
  %file = call ptr @open_file(ptr %root, ptr @membership_file, ptr @empty_string, ptr @empty_string)
  %missing = icmp eq ptr %file, null
  br i1 %missing, label %unlimited, label %read_line
read_line:
  %quota = phi i32 [2147483647, %entry], [%quota, %parse_v1], [%quota, %find_controller], [%min_quota, %read_quota]
  %text = call ptr @fgets(ptr %line, i32 4096, ptr %file)
  %at_end = icmp eq ptr %text, null
  br i1 %at_end, label %done, label %parse_v2
parse_v2:
  %v2_field_count = call i32 (ptr, ptr, ...) @sscanf(ptr %line, ptr @v2_line_format, ptr %group)
  %is_v2 = icmp eq i32 %v2_field_count, 1
  br i1 %is_v2, label %read_quota, label %parse_v1
parse_v1:
  %v1_field_count = call i32 (ptr, ptr, ...) @sscanf(ptr %line, ptr @v1_line_format, ptr %controllers, ptr %group)
  %is_v1 = icmp eq i32 %v1_field_count, 2
  br i1 %is_v1, label %find_controller, label %read_line
find_controller:
  call i32 (ptr, ptr, ptr, ...) @snprintf(
    ptr %line, ptr inttoptr (i32 4096 to ptr), ptr @controllers_format, ptr %controllers)
  %match = call ptr @strstr(ptr %line, ptr @cpu_controller)
  %controls_cpu = icmp ne ptr %match, null
  br i1 %controls_cpu, label %read_quota, label %read_line
read_quota:
  %hierarchy_quota = call i32 @read_hierarchy_quota(ptr %root, ptr %group, i1 %is_v2)
  %min_quota = call i32 @llvm.smin.i32(i32 %quota, i32 %hierarchy_quota)
  br label %read_line
done:
  call i32 @fclose(ptr %file)
  ret i32 %quota
unlimited:
  ret i32 2147483647
}

; The minimum over %group and its ancestors, truncating %group in place. A container may mount only its own group,
; as the root of the hierarchy.
define internal i32 @read_hierarchy_quota(ptr %root, ptr %group, i1 %is_v2) nounwind {
entry:
  %mount = select i1 %is_v2, ptr @v2_mount, ptr @v1_mount
  %quota_file = select i1 %is_v2, ptr @v2_quota_file, ptr @v1_quota_file
  %period_file = select i1 %is_v2, ptr @v2_quota_file, ptr @v1_period_file
  %period_format = select i1 %is_v2, ptr @second_field_format, ptr @first_field_format
  br label %read_group
read_group:
  %quota = phi i32 [2147483647, %entry], [%min_quota, %select_parent]
  %runtime = call double @read_number(ptr %root, ptr %mount, ptr %group, ptr %quota_file, ptr @first_field_format)
  %period = call double @read_number(ptr %root, ptr %mount, ptr %group, ptr %period_file, ptr %period_format)
  %group_quota = call i32 @convert_to_cpus(double %runtime, double %period)
  %min_quota = call i32 @llvm.smin.i32(i32 %quota, i32 %group_quota)
  %separator = call ptr @strrchr(ptr %group, i32 47)  ; '/'
  %is_root = icmp eq ptr %separator, null
  br i1 %is_root, label %done, label %select_parent
select_parent:
  store i8 0, ptr %separator
  br label %read_group
done:
  ret i32 %min_quota
}

; Both are whole microseconds. As doubles, they need no division routine on 32-bit ARM.
define internal i32 @convert_to_cpus(double %runtime, double %period) nounwind {
  %has_runtime = fcmp ogt double %runtime, 0.0
  %has_period = fcmp ogt double %period, 0.0
  %limited = and i1 %has_runtime, %has_period
  br i1 %limited, label %divide, label %unlimited
divide:
  %sum = fadd double %runtime, %period
  %numerator = fsub double %sum, 1.0
  %quotient = fdiv double %numerator, %period
  %cpu_count = call i32 @llvm.fptosi.sat.i32.f64(double %quotient)
  ret i32 %cpu_count
unlimited:
  ret i32 2147483647
}

; ---- Files ----

; Returns 0 if the file is missing, or if the field is no number, such as "max".
define internal double @read_number(ptr %root, ptr %mount, ptr %group, ptr %name, ptr %format) nounwind {
  %value.ptr = alloca double
  store double 0.0, ptr %value.ptr
  %file = call ptr @open_file(ptr %root, ptr %mount, ptr %group, ptr %name)
  %missing = icmp eq ptr %file, null
  br i1 %missing, label %done, label %read
read:
  call i32 (ptr, ptr, ...) @fscanf(ptr %file, ptr %format, ptr %value.ptr)
  call i32 @fclose(ptr %file)
  br label %done
done:
  %value = load double, ptr %value.ptr
  ret double %value
}

; Opens the concatenation of the arguments for reading.
define internal ptr @open_file(ptr %root, ptr %mount, ptr %group, ptr %name) nounwind {
  %path = alloca [4096 x i8]
  call i32 (ptr, ptr, ptr, ...) @snprintf(
    ptr %path, ptr inttoptr (i32 4096 to ptr), ptr @path_format, ptr %root, ptr %mount, ptr %group, ptr %name)
  %file = call ptr @fopen(ptr %path, ptr @read_mode)
  ret ptr %file
}
