#include "products.h"

typedef struct {
    const mx_kernel *kernel;
    mx_buffer values;
    uint8_t *prepared;
    size_t stride;
} prepare_job;

static void prepare_rows(const void *argument, int begin, int end, int thread) {
    (void)thread;
    const prepare_job *job = argument;
    for (int row = begin; row < end; row++)
        job->kernel->prepare(buffer_row(job->values, row), job->values.width, job->prepared + row * job->stride);
}

bool mx_bind(mx_engine *engine, mx_source *source, const mx_weight *weight, mx_factor *factor) {
    mx_kernel kernel = mx_kernel_for(weight->storage, source->is_prefill);
    if (weight->activation_dtype != MX_OWN)
        kernel = source->is_prefill ? mx_float_prefill : mx_float_decode;
    mx_buffer values = source->values;
    *factor = (mx_factor){weight, kernel, {(uint8_t *)values.rows, values.width * sizeof(float), NULL, source->count}};
    if (!kernel.prepare)
        return true;
    for (int i = 0; i < source->form_count; i++) {
        if (source->forms[i].kernel.prepare == kernel.prepare) {
            factor->inputs = source->forms[i].inputs;
            return true;
        }
    }
    // An odd number of cache lines, so that neighbouring tokens fall in different cache sets.
    size_t bytes = (size_t)divide_up(values.width, 64) * kernel.prepared_bytes_per_64;
    size_t stride = ((bytes + CACHE_LINE - 1) / CACHE_LINE | 1) * CACHE_LINE;
    prepare_job job = {&kernel, values, mx_scratch_alloc(engine, stride * source->count), stride};
    if (!job.prepared)
        return false;
    mx_share(engine, prepare_rows, &job, source->count, values.width);
    factor->inputs = (mx_inputs){job.prepared, stride, NULL, source->count};
    source->forms[source->form_count].kernel = kernel;
    source->forms[source->form_count++].inputs = factor->inputs;
    return true;
}

// Streams are used only so far as each thread still gets this many units.
enum { LEAST_UNITS = 8 };

// A work unit is one group of rows of one product. With several streams, it is one group from each stream's rows.
typedef struct {
    const mx_product *products;
    mx_private scratch; // the kernel's, then the main and the gate results of each group in a bundle
    size_t result_floats, prefetch;
    int bundle, streams; // At least one of the two is 1.
} product_job;

static int group_count(const mx_product *product) { return divide_up(product->main.weight->rows, MX_GROUP_ROWS); }

static int unit_count(const product_job *job, const mx_product *product) {
    return divide_up(group_count(product), job->streams);
}

static void put_rows_in_order(float *results, int tokens) {
    typedef VECTOR_OF(float, MX_GROUP_ROWS) group_floats;
    for (group_floats *rows = (group_floats *)results; tokens--; rows++)
        *rows = __builtin_shufflevector(*rows, *rows, 0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15);
}

static void add_panels(const mx_kernel *kernel, const mx_group *groups, int count, const mx_inputs *inputs, float *out,
                       size_t gap, void *scratch) {
    for (int i = 0; i < count; i++)
        memset(out + i * gap, 0, sizeof *out * inputs->count * MX_GROUP_ROWS);
    for (int first = 0; first < groups->columns; first += MX_PANEL_COLUMNS) {
        int columns = min_int(MX_PANEL_COLUMNS, groups->columns - first);
        if (count == MX_BUNDLE && kernel->add_bundle)
            kernel->add_bundle(groups, first, columns, inputs, out, gap, scratch);
        else
            for (int i = 0; i < count; i++)
                kernel->add_panel(&groups[i], first, columns, inputs, out + i * gap, scratch);
    }
}

static void multiply(const product_job *job, const mx_factor *factor, int expert, int index, int count, float *results,
                     void *scratch) {
    const mx_kernel *kernel = &factor->kernel;
    mx_group groups[MX_BUNDLE];
    for (int i = 0; i < count; i++)
        groups[i] = weight_group(factor->weight, expert, index + i, job->prefetch);
    if (kernel->add_panel)
        add_panels(kernel, groups, count, &factor->inputs, results, job->result_floats, scratch);
    for (int i = 0; i < count; i++, results += job->result_floats) {
        if (kernel->multiply)
            kernel->multiply(&groups[i], &factor->inputs, results, scratch);
        if (kernel->in_tile_order)
            put_rows_in_order(results, factor->inputs.count);
    }
}

// Multiplies a single token by `count` groups, starting at `index` and `step` apart.
static void multiply_streams(const product_job *job, const mx_factor *factor, int expert, int index, int step,
                             int count, float *results, void *scratch) {
    if (count > factor->kernel.streams) {
        for (int i = 0; i < count; i++)
            multiply(job, factor, expert, index + i * step, 1, results + i * MX_GROUP_ROWS, scratch);
        return;
    }
    mx_group group = weight_group(factor->weight, expert, index, job->prefetch / job->streams);
    group.streams = count;
    group.gap = step * group.size;
    factor->kernel.multiply(&group, &factor->inputs, results, scratch);
    if (factor->kernel.in_tile_order)
        put_rows_in_order(results, count);
}

static void finish(const product_job *job, const mx_product *product, int index, int groups, const float *main,
                   const float *gate) {
    const mx_product p = *product;
    float main_scale = p.main.weight->scales[p.expert],
          gate_scale = p.gate.weight ? p.gate.weight->scales[p.expert] : 0;
    int first = index * MX_GROUP_ROWS, rows = min_int(groups * MX_GROUP_ROWS, p.main.weight->rows - first);
    for (int token = 0; token < p.main.inputs.count; token++) {
        float *out = buffer_row(p.out, token) + first;
        for (int row = 0; row < rows; row += LANES) {
            size_t at = row / MX_GROUP_ROWS * job->result_floats + token * MX_GROUP_ROWS + row % MX_GROUP_ROWS;
            floats y = load(main + at) * main_scale;
            if (p.bias)
                y += load_some(p.bias + first + row, rows - row);
            if (p.gate.weight) {
                floats opening = load(gate + at) * gate_scale;
                if (p.gate_bias)
                    opening += load_some(p.gate_bias + first + row, rows - row);
                y = gated_product(p.activation, opening, y);
            } else if (p.activation != MX_LINEAR) {
                y = activate(p.activation, y);
            }
            y *= p.scale;
            if (p.accumulate)
                y += load_some(out + row, rows - row);
            store_some(out + row, y, rows - row);
        }
    }
}

static void run_groups(const void *argument, int begin, int end, int thread) {
    const product_job *job = argument;
    uint8_t *scratch = job->scratch.base + thread * job->scratch.stride;
    float *main = (float *)(scratch + MX_KERNEL_SCRATCH_BYTES), *gate = main + job->bundle * job->result_floats;
    const mx_product *product = job->products;
    for (int left = end - begin, index = begin, groups; left; left -= groups, index += groups) {
        while (index >= group_count(product))
            index -= group_count(product++);
        groups = min_int(job->bundle, min_int(left, group_count(product) - index));
        multiply(job, &product->main, product->expert, index, groups, main, scratch);
        if (product->gate.weight)
            multiply(job, &product->gate, product->expert, index, groups, gate, scratch);
        finish(job, product, index, groups, main, gate);
    }
}

static void run_streams(const void *argument, int begin, int end, int thread) {
    const product_job *job = argument;
    uint8_t *scratch = job->scratch.base + thread * job->scratch.stride;
    float *main = (float *)(scratch + MX_KERNEL_SCRATCH_BYTES), *gate = main + job->streams * MX_GROUP_ROWS;
    const mx_product *product = job->products;
    for (int left = end - begin, index = begin, step; left; left--, index++) {
        while (index >= (step = unit_count(job, product)))
            index -= unit_count(job, product++);
        int count = divide_up(group_count(product) - index, step);
        multiply_streams(job, &product->main, product->expert, index, step, count, main, scratch);
        if (product->gate.weight)
            multiply_streams(job, &product->gate, product->expert, index, step, count, gate, scratch);
        for (int i = 0; i < count; i++)
            finish(job, product, index + i * step, 1, main + i * MX_GROUP_ROWS, gate + i * MX_GROUP_ROWS);
    }
}

bool mx_run_products(mx_engine *engine, mx_product *products, int count) {
    if (!mx_round_inputs(engine, products, count))
        return false;
    int groups = 0, units = 0, tokens = 0, streams = 0, threads = mx_threads(engine);
    for (int i = 0; i < count; i++) {
        groups += group_count(&products[i]);
        tokens = max_int(tokens, products[i].main.inputs.count);
        streams = max_int(streams, min_int(mx_streams(engine), products[i].main.kernel.streams));
    }
    product_job job = {
        .products = products,
        .result_floats = (size_t)tokens * MX_GROUP_ROWS,
        .prefetch = mx_prefetch_distance(engine),
        .bundle = products->main.kernel.multiply ? 1 : max_int(1, min_int(MX_BUNDLE, groups / (2 * threads))),
        .streams = 1,
    };
    if (tokens == 1 && job.bundle == 1)
        job.streams = max_int(1, min_int(streams, groups / (LEAST_UNITS * threads)));
    for (int i = 0; i < count; i++)
        units += unit_count(&job, &products[i]);
    size_t results_bytes = 2 * job.bundle * job.streams * job.result_floats * sizeof(float);
    job.scratch = mx_scratch_per_thread(engine, MX_KERNEL_SCRATCH_BYTES + results_bytes);
    if (!job.scratch.base)
        return false;
    int grain = mx_grain((size_t)products->main.weight->columns * tokens * job.streams * 4);
    mx_share_by(engine, job.streams > 1 ? run_streams : run_groups, &job, units,
                divide_up(grain, job.bundle) * job.bundle);
    return true;
}

bool mx_run_project(mx_engine *engine, const mx_op *any, const mx_span *span) {
    const mx_project *op = &any->project;
    mx_source source = source_of(op->source, span);
    mx_product products[MX_MAX_TARGETS];
    for (int i = 0; i < op->target_count; i++) {
        const mx_target *target = &op->targets[i];
        products[i] = (mx_product){
            .out = rows_of(target->out, span), .bias = target->bias, .scale = op->scale, .accumulate = op->accumulate};
        if (!mx_bind(engine, &source, &target->weight, &products[i].main))
            return false;
    }
    return mx_run_products(engine, products, op->target_count);
}

bool mx_run_project_heads(mx_engine *engine, const mx_op *any, const mx_span *span) {
    const mx_project_heads *op = &any->project_heads;
    mx_source source = source_of(op->source, span);
    source.values.width /= op->heads, source.count *= op->heads; // Each head is prepared as a row of its own.
    mx_product *products = mx_scratch_alloc(engine, op->heads * sizeof *products);
    mx_factor all;
    if (!products || !mx_bind(engine, &source, &op->weight, &all))
        return false;
    for (int head = 0; head < op->heads; head++) {
        mx_product *own = &products[head];
        *own = (mx_product){.main = all, .expert = head, .out = rows_of(op->out, span), .scale = 1};
        own->main.inputs =
            (mx_inputs){all.inputs.base + head * all.inputs.stride, all.inputs.stride * op->heads, NULL, span->count};
        own->out.rows += head * op->weight.rows;
    }
    return mx_run_products(engine, products, op->heads);
}

bool mx_run_gated(mx_engine *engine, const mx_op *any, const mx_span *span) {
    const mx_gated *op = &any->gated;
    mx_source source = source_of(op->source, span);
    mx_product product = {.out = rows_of(op->out, span), .scale = 1, .activation = op->activation};
    return mx_bind(engine, &source, &op->up, &product.main) &&
           (!op->gate.rows || mx_bind(engine, &source, &op->gate, &product.gate)) &&
           mx_run_products(engine, &product, 1);
}
