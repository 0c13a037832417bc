/* The real program, but rank 1 has a fault. It is linked so that its devices come through here.
 *
 * FAULT holds what goes wrong ("fail", "hang" or "dawdle") and when: at "open", during the "load",
 * or in the middle of the "step" whose first row is at FATAL_POSITION. A GPU's host only
 * launches that step, so there the other ranks' GPUs are left waiting in the middle of it.
 *
 * With "vanish", its GPU seems to run the first probe of a path, but nothing reaches the others. */
#include <setjmp.h>
#include <stdlib.h>
#include <unistd.h>

#include "cli/console.h"
#include "cli/options.h"
#include "kernels/host_device.h"

enum {
    FAULTY_RANK = 1,
    FATAL_POSITION = 100,
    DAWDLE_MICROSECONDS = 100000,
};

static struct {
    const DeviceMethods *real_methods;
    const Ops *real_ops;
    DeviceMethods methods;
    Ops ops;
    jmp_buf out_of_step;
    bool is_planning;
    int probes;
} saboteur;

static _Thread_local bool drops_launches;

static bool fault_has(const char *word)
{
    const char *fault = getenv("FAULT");
    return fault && strstr(fault, word);
}

static bool survives(const char *when)
{
    if (!fault_has(when)) {
        return true;
    }
    while (fault_has("hang")) {
        pause();
    }
    return fault_has("dawdle") && usleep(DAWDLE_MICROSECONDS) == 0;
}

static bool fall_off(Error *error)
{
    return error_set(error, ERROR_SYSTEM, "the device fell off the bus");
}

static bool matrix_write(Device *device, Matrix *matrix, const MatrixPiece *piece, Error *error)
{
    return survives("load") ? saboteur.real_methods->matrix_write(device, matrix, piece, error)
                            : fall_off(error);
}

static bool plan(Device *device, Program program, StepCounts limits, Error *error)
{
    saboteur.is_planning = true;
    bool ok = saboteur.real_methods->plan(device, program, limits, error);
    saboteur.is_planning = false;
    return ok;
}

/* Planning uploads only each probe's pattern. */
static bool upload(Device *device, void *to, const void *from, size_t bytes, Error *error)
{
    drops_launches = fault_has("vanish") && saboteur.is_planning && saboteur.probes++ == 0;
    return saboteur.real_methods->upload(device, to, from, bytes, error);
}

static bool is_fatal(const Step *step)
{
    return step && step->counts.rows > 0 && step_rows(step)[0].position == FATAL_POSITION;
}

static void attention(Device *device, const AttentionOp *op)
{
    if (device->kind == DEVICE_CPU && is_fatal(host_device(device)->step) && !survives("step")) {
        longjmp(saboteur.out_of_step, 1);
    }
    saboteur.real_ops->attention(device, op);
}

static bool submit(Device *device, const Step *step, Error *error)
{
    if (device->kind == DEVICE_CUDA && is_fatal(step) && !survives("step")) {
        return fall_off(error);
    }
    if (setjmp(saboteur.out_of_step)) {
        return fall_off(error);
    }
    return saboteur.real_methods->submit(device, step, error);
}

typedef Device *Opener(const DeviceOptions *options, Error *error);

static Device *open_faulty(Opener *open, const DeviceOptions *options, Error *error)
{
    if (options->launch.rank != FAULTY_RANK) {
        return open(options, error);
    }
    Device *device = survives("open") || fall_off(error) ? open(options, error) : NULL;
    if (device) {
        saboteur.real_methods = device->methods;
        saboteur.real_ops = device->ops;
        saboteur.methods = *device->methods;
        saboteur.ops = *device->ops;
        saboteur.methods.matrix_write = matrix_write;
        saboteur.methods.plan = plan;
        saboteur.methods.upload = upload;
        saboteur.methods.submit = submit;
        saboteur.ops.attention = attention;
        device->methods = &saboteur.methods;
        device->ops = &saboteur.ops;
    }
    return device;
}

Opener real_cpu_open __asm__("__real_cpu_open");
Opener open_faulty_cpu __asm__("__wrap_cpu_open");

Device *open_faulty_cpu(const DeviceOptions *options, Error *error)
{
    return open_faulty(real_cpu_open, options, error);
}

#ifdef NYBBLE_HAS_CUDA
Opener real_cuda_open __asm__("__real_cuda_open");
Opener open_faulty_gpu __asm__("__wrap_cuda_open");

Device *open_faulty_gpu(const DeviceOptions *options, Error *error)
{
    return open_faulty(real_cuda_open, options, error);
}

typedef int KernelLauncher(const void *config, const void *kernel, void **arguments);
KernelLauncher real_launch __asm__("__real_cudaLaunchKernelExC");
KernelLauncher launch_or_drop __asm__("__wrap_cudaLaunchKernelExC");

int launch_or_drop(const void *config, const void *kernel, void **arguments)
{
    return drops_launches ? 0 : real_launch(config, kernel, arguments);
}
#endif

int main(int count, char **arguments)
{
    Console console;
    Log log = console_open(&console);
    Options options;
    Error error = {0};
    int status = options_parse(count, arguments, log, &options, &error)
                     ? options.run(&options)
                     : console_fail(&log, &error);
    options_free(&options);
    return status;
}
