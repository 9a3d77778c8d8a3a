/* A qemu plugin that counts each aarch64 instruction's executions between two getppid calls of a single-threaded guest.
 * After every second call it prints lines of "address word count", and then "end", to standard output. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* From qemu-plugin.h, which Debian does not ship. */
size_t qemu_plugin_tb_n_insns(const void *block);
uint64_t qemu_plugin_tb_vaddr(const void *block);
void *qemu_plugin_tb_get_insn(const void *block, size_t index);
void *qemu_plugin_insn_haddr(const void *instruction);
void qemu_plugin_register_vcpu_tb_trans_cb(uint64_t id, void (*)(uint64_t, void *));
void qemu_plugin_register_vcpu_tb_exec_cb(void *block, void (*)(unsigned, void *), int flags, void *data);
void qemu_plugin_register_vcpu_syscall_ret_cb(uint64_t id, void (*)(uint64_t, unsigned, int64_t, int64_t));

int qemu_plugin_version = PLUGIN_VERSION;

enum { GETPPID = 173 };

typedef struct Block {
    struct Block *next;
    uint64_t address, execution_count;
    size_t length;
    uint32_t words[];
} Block;

static Block *blocks;
static int is_counting;

static void count_execution(unsigned cpu, void *block) { ((Block *)block)->execution_count++; }

static void register_block(uint64_t id, void *qemu_block) {
    size_t length = qemu_plugin_tb_n_insns(qemu_block);
    Block *block = malloc(sizeof *block + 4 * length);
    *block = (Block){blocks, qemu_plugin_tb_vaddr(qemu_block), 0, length};
    for (size_t i = 0; i < length; i++)
        memcpy(&block->words[i], qemu_plugin_insn_haddr(qemu_plugin_tb_get_insn(qemu_block, i)), 4);
    blocks = block;
    qemu_plugin_register_vcpu_tb_exec_cb(qemu_block, count_execution, 0, block);
}

static void handle_syscall_return(uint64_t id, unsigned cpu, int64_t call, int64_t result) {
    if (call != GETPPID) return;
    for (Block *block = blocks; block; block = block->next) {
        for (size_t i = 0; is_counting && block->execution_count && i < block->length; i++)
            printf("%" PRIu64 " %" PRIu32 " %" PRIu64 "\n", block->address + 4 * i, block->words[i], block->execution_count);
        block->execution_count = 0;
    }
    if (is_counting) puts("end");
    fflush(stdout);
    is_counting = !is_counting;
}

int qemu_plugin_install(uint64_t id, const void *info, int argc, char **argv) {
    qemu_plugin_register_vcpu_tb_trans_cb(id, register_block);
    qemu_plugin_register_vcpu_syscall_ret_cb(id, handle_syscall_return);
    return 0;
}
