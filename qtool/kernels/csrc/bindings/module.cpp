// The extension module qtool.kernels._native. Only this directory includes Python's headers.
#include <algorithm>
#include <functional>
#include <memory>

#include "cpu.h"
#include "dispatch.h"
#include "packed_sizes.h"
#include "pool.h"
#include "read_blocks.h"
#include "read_cached.h"
#include "read_formulas.h"
#include "read_jobs.h"
#include "shares.h"
#include "slabs.h"
#include "statistics_bindings.h"

namespace qtool {
namespace {

// An instruction set and the threads to run it on.
struct Machine {
  Machine(const char* name, size_t threads) : pool(std::make_shared<Pool>(threads)) {
    for (const Path& path : compiled_paths()) {
      if (path.supported && std::string(path.name) == name) isa = path.isa;
    }
    require(isa != nullptr, name, "cannot run here");
  }

  const Isa* isa = nullptr;
  std::shared_ptr<Pool> pool;
  Slabs slabs;  // used under the GIL
};

// Room for the packed form of a [groups, columns, taps, channels] view.
struct Packed {
  Packed(const Isa& packer, const View& source, bool with_limits) : isa(&packer) {
    const size_t* shape = source.shape;
    require(double(shape[0]) * double(shape[1] + 64) * (double(shape[2]) * double(shape[3]) + 64) <
                1e15,
            "weights", "are too large");
    const PackedSizes sizes = lay_out(weights, source, packer.panel_columns);
    values.reserve(sizes.values);
    sums.reserve(sizes.sums * sizeof(int32_t));
    if (with_limits) limits.reserve(sizes.limits * sizeof(uint16_t));
    weights.values = values.as<int8_t>();
    weights.sums = sums.as<int32_t>();
    weights.limits = with_limits ? limits.as<uint16_t>() : nullptr;
  }

  const Isa* isa;
  PackedWeights weights{};
  Buffer values, sums, limits;
};

struct Weights {
  std::shared_ptr<Packed> packed;
};

struct BlockWeights {
  struct Held {
    PackedBlocks weights{};
    std::shared_ptr<uint8_t> data;
  };
  std::shared_ptr<Held> held = std::make_shared<Held>();
  size_t bytes = 0;
};

// Work that is bound to its arrays, and runs without the GIL.
struct Op {
  std::vector<std::function<void(Share)>> steps;
  std::vector<nb::ndarray<nb::ro>> arrays;
  bool winograd = false, shortens = false;

  void run() const {
    const nb::gil_scoped_release release;
    for (const auto& step : steps) step({});
  }
};

// `owned` is whatever else the job points into.
template <class Job>
Op make_op(const Machine& machine, void (*driver)(const Job&, Pool&), const Job& job,
           Arguments& args, std::shared_ptr<void> owned = nullptr) {
  const auto step = [driver, job, pool = machine.pool, owned](Share share) {
    if (share.used == share.whole) return driver(job, *pool);
    Job part = job;
    shorten(part, share);
    driver(part, *pool);
  };
  Job trial = job;
  return {{step}, args.release(), false, shorten(trial, {})};
}

template <auto Driver, auto Read>
Op bind_job(const Machine& machine, const nb::kwargs& values) {
  Arguments args(values);
  return make_op(machine, machine.isa->*Driver, Read(args), args);
}

Weights pack(const Machine& machine, const nb::kwargs& values) {
  Arguments args(values);
  const View source = args.view("weights", 4, kBytes, kStrided);
  const auto packed = std::make_shared<Packed>(*machine.isa, source, true);
  const size_t survey = machine.isa->survey_bytes(packed->weights.padded_depth);
  const Buffer surveys(survey * machine.pool->threads());
  const nb::gil_scoped_release release;
  machine.isa->pack({source, &packed->weights, surveys.as()}, *machine.pool);
  return {packed};
}

Op bind_gemm(const Machine& machine, const Weights& weights, const nb::kwargs& values) {
  Arguments args(values);
  require(weights.packed->isa == machine.isa, "weights", "were packed for another path");
  const GemmJob job = read_gemm(args, weights.packed->weights, false);
  Op op = make_op(machine, machine.isa->gemm, job, args, weights.packed);
  op.winograd = machine.isa->takes_winograd(job);
  return op;
}

// A batch of products is a GEMM in groups, whose weights are packed on every call.
Op bind_matmul(const Machine& machine, const nb::kwargs& values) {
  Arguments args(values);
  const View source = args.view("weights", 4, kBytes, kStrided);
  const auto packed = std::make_shared<Packed>(*machine.isa, source, false);
  const GemmJob job = read_gemm(args, packed->weights, true);
  const auto step = [machine, packed, source, job](Share) {
    machine.isa->pack({source, &packed->weights, nullptr}, *machine.pool);
    machine.isa->gemm(job, *machine.pool);
  };
  return {{step}, args.release()};
}

BlockWeights pack_block_weights(Machine& machine, const nb::kwargs& values) {
  Arguments args(values);
  const BlockSource source = read_block_source(args);
  BlockWeights packed;
  auto& [weights, data] = *packed.held;
  packed.bytes = lay_out(weights, source, machine.isa->block_panel_columns);
  data = machine.slabs.take(packed.bytes);
  weights.data = data.get();
  const nb::gil_scoped_release release;
  pack_blocks(weights, source, *machine.pool);
  return packed;
}

Op bind_block_gemm(const Machine& machine, const BlockWeights& packed, const nb::kwargs& values) {
  Arguments args(values);
  const PackedBlocks& weights = packed.held->weights;
  require(weights.panel_columns == machine.isa->block_panel_columns, "weights",
          "were packed for another path");
  return make_op(machine, machine.isa->block_gemm, read_block_gemm(args, weights), args,
                 packed.held);
}

void unpack_columns(const BlockWeights& packed, const nb::kwargs& values) {
  Arguments args(values);
  const PackedBlocks& weights = packed.held->weights;
  const View out = args.view("out", 2, {Type::u8}, kWrite);
  require_shape(out, "out", 1, 1, out.shape[2], weights.depth);
  const int64_t* columns = args.vector<int64_t>("columns", Type::i64, out.shape[2]);
  for (size_t i = 0; i < out.shape[2]; ++i) {
    const size_t column = size_t(columns[i]);
    require(column < weights.columns, "columns", "is out of range");
    unpack_column(weights, column, out.data + ptrdiff_t(i) * out.stride[2]);
  }
}

Op bind_dynamic_quantize(const Machine& machine, const nb::kwargs& values) {
  Arguments args(values);
  DynamicQuantizeJob job = read_dynamic_quantize(args);
  const auto extremes = std::make_shared<std::vector<Extremes>>(machine.pool->threads());
  job.extremes = extremes->data();
  return make_op(machine, machine.isa->dynamic_quantize, job, args, extremes);
}

// `used` is read on each call. Unless it is from 1 to `rows`, all the work is done.
Op first_rows(const Op& op, const nb::kwargs& values) {
  Arguments args(values);
  const int64_t* used = args.vector<int64_t>("used", Type::i64, 1);
  const size_t rows = size_t(args.integer("rows", 1, INT32_MAX));
  Op part{{}, args.release(), op.winograd};
  part.arrays.insert(part.arrays.end(), op.arrays.begin(), op.arrays.end());
  for (const auto& step : op.steps) {
    part.steps.push_back([step, used, rows](Share) {
      const size_t count = size_t(*used);
      step({count >= 1 && count <= rows ? count : rows, rows});
    });
  }
  return part;
}

Op chain(const nb::list& ops) {
  Op all;
  for (const nb::handle item : ops) {
    const Op& op = nb::cast<const Op&>(item);
    all.steps.insert(all.steps.end(), op.steps.begin(), op.steps.end());
    all.arrays.insert(all.arrays.end(), op.arrays.begin(), op.arrays.end());
  }
  return all;
}

nb::dict cpu_features() {
  const CpuFeatures cpu = detect_cpu();
  nb::dict has;
  has["avx2"] = cpu.avx2, has["avx512"] = cpu.avx512;
  has["avxvnni"] = cpu.avxvnni, has["avx512vnni"] = cpu.avx512vnni;
  has["neon"] = cpu.neon, has["dotprod"] = cpu.dotprod, has["i8mm"] = cpu.i8mm;
  return has;
}

nb::dict paths() {
  nb::dict supported;
  for (const Path& path : compiled_paths()) supported[path.name] = path.supported;
  return supported;
}

}  // namespace
}  // namespace qtool

NB_MODULE(_native, m) {
  using namespace qtool;
  nb::set_leak_warnings(false);  // backends are cached until the process ends
  m.attr("VECTOR_SLACK") = kVectorSlack;
  m.attr("DEPTHWISE_REACH") = kDepthwiseReach;
  m.def("cpu_features", cpu_features);
  m.def("paths", paths);
  m.def("chain", chain);
  bind_statistics(m);
  nb::class_<Op>(m, "Op")
      .def("__call__", &Op::run)
      .def("first_rows", first_rows)
      .def_ro("shortens", &Op::shortens)
      .def_ro("winograd", &Op::winograd);
  nb::class_<Weights>(m, "Weights");
  nb::class_<BlockWeights>(m, "BlockWeights")
      .def_ro("bytes", &BlockWeights::bytes)
      .def("unpack", unpack_columns);
  nb::class_<Machine>(m, "Machine")
      .def(nb::init<const char*, size_t>())
      .def("pack", pack)
      .def("gemm", bind_gemm)
      .def("matmul", bind_matmul)
      .def("pack_blocks", pack_block_weights)
      .def("block_gemm", bind_block_gemm)
      .def("dynamic_quantize", bind_dynamic_quantize)
      .def("depthwise", bind_job<&Isa::depthwise, read_depthwise>)
      .def("convert", bind_job<&Isa::convert, read_convert>)
      .def("quantize_rows", bind_job<&Isa::quantize_rows, read_quantize_rows>)
      .def("binary", bind_job<&Isa::binary, read_binary>)
      .def("lookup", bind_job<&Isa::lookup, read_lookup>)
      .def("pooling", bind_job<&Isa::pooling, read_pooling>)
      .def("layer_norm", bind_job<&Isa::layer_norm, read_layer_norm>)
      .def("softmax", bind_job<&Isa::softmax, read_softmax>)
      .def("embedding", bind_job<&Isa::embedding, read_embedding>)
      .def("float_gemm", bind_job<&Isa::float_gemm, read_float_gemm>)
      .def("fill_cache", bind_job<&Isa::fill_cache, read_fill_cache>)
      .def("arithmetic", bind_job<&Isa::arithmetic, read_arithmetic>)
      .def("pointwise", bind_job<&Isa::pointwise, read_pointwise>)
      .def("float_conv", bind_job<&Isa::float_conv, read_float_conv>)
      .def("recurrent", bind_job<&Isa::recurrent, read_recurrent>)
      .def("cached_attention", bind_job<&Isa::cached_attention, read_cached_attention>)
      .def("attention", bind_job<&Isa::attention, read_attention>);
}
