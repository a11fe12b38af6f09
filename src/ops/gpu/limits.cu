/* Measures the GPU's read bandwidth with a kernel of its own, and its matrix rates with cuBLASLt. */
#include "ops/gpu/limits.h"

#include "base/shared_library.h"
#include "ops/dispatch.h"
#include "ops/gpu/simt.cuh"

#include <cublasLt.h>

namespace
{

constexpr size_t MEMORY_BYTES = 4ULL << 30;
constexpr int N_TRIALS = 5;

/* The device, and memory that each measurement divides as it likes. */
struct bench {
    device *d;
    dispatcher *ops;
    char *memory;

    cudaStream_t stream() const
    {
        return static_cast<cudaStream_t>(device_stream(d));
    }

    void fill(void *out, weight_format format, int64_t count, float low, float high) const
    {
        fill_args args = {out, count, format, (uint64_t)(static_cast<char *>(out) - memory), low, high};
        op_fill(ops, &args);
    }

    /* Raises *rate to the best of a few trials of `work`, which queues that amount. */
    template <typename Work>
    bool raise_rate(double *rate, double amount, Work work, error *err) const
    {
        device_event *marks[N_TRIALS + 1];
        for (device_event *&mark : marks) {
            mark = device_event_create(d);
            work();
            device_event_record(d, mark);
        }
        bool ok = device_wait(d, err);
        for (int i = 0; ok && i < N_TRIALS; i++)
            *rate = fmax(*rate, amount / device_event_seconds(d, marks[i], marks[i + 1]));
        for (device_event *mark : marks)
            device_event_free(d, mark);
        return ok;
    }
};

/* ---- Bandwidth ---- */

constexpr int READ_THREADS = 512;

/* Blocks take turns at tiles of LOADS vectors a thread, whose loads are all in flight at once. */
template <int LOADS>
__global__ void __launch_bounds__(READ_THREADS) read_memory(uint4 *memory)
{
    constexpr size_t TILE = LOADS * READ_THREADS;
    uint32_t digest = 0;
    for (size_t at = blockIdx.x * TILE; at < MEMORY_BYTES / sizeof(uint4); at += gridDim.x * TILE) {
        uint4 v[LOADS];
#pragma unroll
        for (int i = 0; i < LOADS; i++)
            v[i] = load_once(memory + at + i * READ_THREADS + threadIdx.x);
#pragma unroll
        for (int i = 0; i < LOADS; i++)
            digest ^= v[i].x ^ v[i].y ^ v[i].z ^ v[i].w;
    }
    if (digest == 1) /* This hardly ever holds, but it stops the compiler from removing the loads. */
        memory->x = digest;
}

/* Which shape of grid is fastest differs between cards, so it tries several. */
template <int LOADS>
bool measure_reads(const bench &b, double *rate, error *err)
{
    unsigned n_sms = device_describe(b.d)->n_sms;
    const unsigned grids[] = {2 * n_sms, 4 * n_sms, MEMORY_BYTES / (LOADS * READ_THREADS * sizeof(uint4))};
    for (unsigned n_blocks : grids) {
        auto read = [&] {
            read_memory<LOADS>
                <<<n_blocks, READ_THREADS, 0, b.stream()>>>(reinterpret_cast<uint4 *>(b.memory));
        };
        if (!b.raise_rate(rate, MEMORY_BYTES, read, err))
            return false;
    }
    return true;
}

/* ---- Matrices ---- */

#define FOR_EACH_LT_FUNCTION(X)                                                                              \
    X(Create)                                                                                                \
    X(Destroy)                                                                                               \
    X(GetStatusName)                                                                                         \
    X(MatmulDescCreate)                                                                                      \
    X(MatmulDescSetAttribute)                                                                                \
    X(MatmulDescDestroy)                                                                                     \
    X(MatrixLayoutCreate)                                                                                    \
    X(MatrixLayoutDestroy)                                                                                   \
    X(MatmulPreferenceCreate)                                                                                \
    X(MatmulPreferenceSetAttribute)                                                                          \
    X(MatmulPreferenceDestroy)                                                                               \
    X(MatmulAlgoGetHeuristic)                                                                                \
    X(Matmul)

struct lt_library {
#define DECLARE(name) decltype(&cublasLt##name) name;
    FOR_EACH_LT_FUNCTION(DECLARE)
#undef DECLARE
};

bool load_library(lt_library *lt, error *err)
{
#define ENTRY(name) {"cublasLt" #name, &lt->name},
    const library_function functions[] = {FOR_EACH_LT_FUNCTION(ENTRY){}};
#undef ENTRY
    shared_library library = {.name = "cuBLASLt",
                              .files = {"libcublasLt.so.13", "/usr/local/cuda/lib64/libcublasLt.so.13"},
                              .functions = functions,
                              .is_loaded = false};
    return shared_library_load(&library, err);
}

constexpr int64_t SIDE = 8192;
constexpr size_t PART_BYTES = SIDE * SIDE * sizeof(bf16);
constexpr int MAX_ALGORITHMS = 4, PRODUCTS_PER_TRIAL = 4;

/* out = a^T b, the one arrangement that FP8 allows. It keeps the first failure, and then does nothing. */
class lt_product
{
  public:
    lt_product(const lt_library &library, const bench &b, weight_format format) : lt(library), on(b)
    {
        bool is_fp8 = format == FORMAT_FP8_BLOCK;
        float bound = is_fp8 ? 448.0F : 1.0F;
        b.fill(part(A), format, SIDE * SIDE, -bound, bound);
        b.fill(part(B), format, SIDE * SIDE, -bound, bound);

        call(lt.Create, &handle);
        call(lt.MatrixLayoutCreate, &inputs, is_fp8 ? CUDA_R_8F_E4M3 : CUDA_R_16BF, SIDE, SIDE, SIDE);
        call(lt.MatrixLayoutCreate, &output, CUDA_R_16BF, SIDE, SIDE, SIDE);
        call(lt.MatmulPreferenceCreate, &preference);
        uint64_t workspace_bytes = PART_BYTES;
        call(lt.MatmulPreferenceSetAttribute, preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
             &workspace_bytes, sizeof workspace_bytes);
        call(lt.MatmulDescCreate, &operation, CUBLAS_COMPUTE_32F, CUDA_R_32F);
        set(CUBLASLT_MATMUL_DESC_TRANSA, (int32_t)CUBLAS_OP_T);
        if (is_fp8) {
            /* Scales are random too, so their layout does not matter. */
            b.fill(part(SCALES), FORMAT_F32, SIDE * SIDE / FP8_BLOCK, 0.5F / bound, 1.0F / bound);
            set(CUBLASLT_MATMUL_DESC_A_SCALE_MODE, (int32_t)CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F);
            set(CUBLASLT_MATMUL_DESC_B_SCALE_MODE, (int32_t)CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F);
            set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, part(SCALES));
            set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, part(SCALES));
        }
    }

    ~lt_product()
    {
        if (operation)
            lt.MatmulDescDestroy(operation);
        if (preference)
            lt.MatmulPreferenceDestroy(preference);
        if (output)
            lt.MatrixLayoutDestroy(output);
        if (inputs)
            lt.MatrixLayoutDestroy(inputs);
        if (handle)
            lt.Destroy(handle);
    }

    /* The best rate among the algorithms that the library suggests. */
    bool measure(double *rate, error *err)
    {
        cublasLtMatmulHeuristicResult_t suggested[MAX_ALGORITHMS];
        int n_suggested = 0;
        call(lt.MatmulAlgoGetHeuristic, handle, operation, inputs, inputs, output, output, preference,
             MAX_ALGORITHMS, suggested, &n_suggested);
        for (int i = 0; i < n_suggested; i++) {
            auto multiply = [&] {
                const float one = 1, zero = 0;
                for (int repeat = 0; repeat < PRODUCTS_PER_TRIAL; repeat++)
                    call(lt.Matmul, handle, operation, &one, part(A), inputs, part(B), inputs, &zero,
                         part(OUT), output, part(OUT), output, &suggested[i].algo, part(WORKSPACE),
                         PART_BYTES, on.stream());
            };
            if (!on.raise_rate(rate, 2.0 * SIDE * SIDE * SIDE * PRODUCTS_PER_TRIAL, multiply, err))
                return false;
        }
        if (status != CUBLAS_STATUS_SUCCESS)
            return fail(err, "%s", lt.GetStatusName(status));
        return n_suggested > 0 || fail(err, "it has no algorithm");
    }

  private:
    enum part_name { A, B, OUT, SCALES, WORKSPACE };

    const lt_library &lt;
    const bench &on;
    cublasStatus_t status = CUBLAS_STATUS_SUCCESS;
    cublasLtHandle_t handle = nullptr;
    cublasLtMatrixLayout_t inputs = nullptr, output = nullptr;
    cublasLtMatmulPreference_t preference = nullptr;
    cublasLtMatmulDesc_t operation = nullptr;

    void *part(part_name name) const
    {
        return on.memory + name * PART_BYTES;
    }

    template <typename Function, typename... Arguments>
    void call(Function function, Arguments... arguments)
    {
        if (status == CUBLAS_STATUS_SUCCESS)
            status = function(arguments...);
    }

    template <typename T>
    void set(cublasLtMatmulDescAttributes_t attribute, T value)
    {
        call(lt.MatmulDescSetAttribute, operation, attribute, &value, sizeof value);
    }
};

bool measure_products(const lt_library &lt, const bench &b, weight_format format, double *rate, error *err)
{
    return lt_product(lt, b, format).measure(rate, err) ||
           error_prefix(err, "cannot time cuBLASLt in %s", format_name(format));
}

} // namespace

bool gpu_measure_limits(device *d, gpu_limits *limits, error *err)
{
    if (device_describe(d)->kind != DEVICE_CUDA)
        return fail(err, "%s is not a GPU", device_describe(d)->name);
    lt_library lt;
    if (!load_library(&lt, err))
        return false;
    auto *memory = static_cast<char *>(device_alloc(d, MEMORY_BYTES, err));
    if (!memory)
        return false;

    bench b = {d, dispatcher_create(d, DTYPE_BF16), memory};
    b.fill(memory, FORMAT_F32, MEMORY_BYTES / sizeof(float), -1, 1);
    *limits = {};
    bool ok = measure_reads<4>(b, &limits->read_bytes_per_second, err) &&
              measure_reads<8>(b, &limits->read_bytes_per_second, err) &&
              measure_products(lt, b, FORMAT_BF16, &limits->bf16_flops_per_second, err) &&
              measure_products(lt, b, FORMAT_FP8_BLOCK, &limits->fp8_flops_per_second, err);
    dispatcher_free(b.ops);
    device_free(d, memory);
    return ok;
}
