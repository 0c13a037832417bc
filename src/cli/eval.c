/* nybble eval: perplexity on a text, and the divergence from a reference. */
#include "tools/eval/eval.h"

#include <stdlib.h>

#include "cli/console.h"
#include "cli/options.h"

int command_eval(const Options *options)
{
    const EvalFlags *flags = &options->eval;
    Error error = {0};
    if (!flags->text) {
        error_set(&error, ERROR_INVALID, "name a text to read: nybble eval MODEL --text FILE");
        console_fail(&options->runtime.log, &error);
        return EXIT_USAGE;
    }
    EvalPlan plan = {
        .text = flags->text,
        .window = flags->window,
        .max_tokens = flags->max_tokens,
        .reference = flags->reference,
        .reference_quantization = flags->reference_quantization,
        .reference_dtype = flags->reference_dtype,
        .reference_prefill_activations = flags->reference_prefill_activations,
    };
    EvalReport report;
    if (!eval_run(&options->runtime, &plan, &report, &error)) {
        return console_fail(&options->runtime.log, &error);
    }
    Buffer text = {0};
    (options->json ? eval_write_json : eval_write_table)(&report, &text);
    bool printed = console_print(text.data, &error);
    buffer_free(&text);
    return printed ? EXIT_SUCCESS : console_fail(&options->runtime.log, &error);
}
