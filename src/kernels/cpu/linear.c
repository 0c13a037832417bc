/* The embed and linear ops. product.c has the tiling. */
#include "kernels/cpu/product.h"

typedef struct {
    const HostDevice *host;
    const EmbedOp *op;
} Embedding;

static void embed_row(void *context, int row, int thread)
{
    (void)thread;
    const Embedding *job = context;
    const EmbedOp *op = job->op;
    int index = host_log_token(job->host, op->tokens, row) - op->first_token;
    if (!op->table) {
        return;
    }
    float *values = (float *)op->output.data + (size_t)row * op->output.width;
    if (index >= 0 && index < matrix_rows(&op->table->shape)) {
        cpu_matrix_read_row(cpu_matrix(op->table), index, values);
    } else {
        memset(values, 0, op->output.width * sizeof *values);
    }
}

void cpu_embed(Device *device, const EmbedOp *op)
{
    CpuDevice *cpu = cpu_device(device);
    if (host_begin(&cpu->host)) {
        thread_pool_run(cpu->pool, cpu->host.counts.rows, embed_row, &(Embedding){&cpu->host, op});
    }
}

void cpu_linear(Device *device, const LinearOp *op)
{
    CpuDevice *cpu = cpu_device(device);
    HostDevice *host = &cpu->host;
    int rows = op->samples_only ? host->counts.samples : host->counts.rows;
    int32_t *sources = op->samples_only ? host_take(host, rows, sizeof *sources) : NULL;
    Product product = {
        .matrix = op->matrix,
        .input = op->input,
        .bias = op->bias,
        .output = op->output,
        .groups = op->groups,
        .sources = sources,
        .narrowing = op->narrowing,
        .generated_rows = host->counts.generated_rows,
    };
    product_plan(&product, cpu, rows);
    if (!host_begin(host)) {
        return;
    }
    for (int i = 0; sources && i < rows; i++) {
        sources[i] = step_samples(host->step)[i].row;
    }
    product_run(&product, rows);
}
