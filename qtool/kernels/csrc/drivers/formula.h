// Elementwise formulas. A piece of the tensor is taken through all of a formula's instructions a
// chunk at a time, with the running value in registers.

constexpr size_t kChunkBlocks = kLanes == 16 ? 4 : 2;
constexpr size_t kFormulaChunk = kChunkBlocks * kBlock;
// Elements in a piece. Its operands then stay in the level-1 cache.
constexpr size_t kPiece = 4096;

template <class T>
void move_rows(uint8_t* to, ptrdiff_t to_row, ptrdiff_t to_step, const uint8_t* from,
               ptrdiff_t from_row, ptrdiff_t from_step, size_t rows, size_t columns) {
  constexpr ptrdiff_t kSize = sizeof(T);
  if (to_step == kSize && from_step == kSize) {
    for (; rows > 0; --rows, to += to_row, from += from_row) {
      size_t c = 0;
      for (; c + 64 <= columns * kSize; c += 64) memcpy(to + c, from + c, 64);
      if (c < columns * kSize) copy_short(to + c, from + c, columns * kSize - c);
    }
    return;
  }
  if (columns == kColours && from_row == kSize && to_step == kSize && to_row == kColours * kSize) {
    return interleave_colours<T>(to, from, from_step, rows);
  }
  if (columns < rows) {
    return move_rows<T>(to, to_step, to_row, from, from_step, from_row, columns, rows);
  }
  for (; rows > 0; --rows, to += to_row, from += from_row) {
    QTOOL_UNROLL
    for (ptrdiff_t c = 0; c < ptrdiff_t(columns); ++c) {
      memcpy(to + c * to_step, from + c * from_step, sizeof(T));
    }
  }
}

// Part of one matrix: whole rows, or part of one row.
struct Piece {
  size_t matrix, row, rows, column, columns;
};

class Evaluator {
 public:
  // For pieces of at most this many rows and columns.
  Evaluator(const Formula& formula, size_t rows, size_t columns, Layout& layout)
      : formula_(formula) {
    for (size_t i = 0; i < formula.slot_count; ++i) {
      const Slot& slot = formula.slots[i];
      modes_[i] = mode_of(slot, rows, columns);
      size_t count = modes_[i] == repeated ? repeats() * columns : kFormulaChunk;
      if (modes_[i] > repeated) count = round_up(rows * columns + kBlock, kFormulaChunk);
      places_[i] = layout.add(count * size_of(slot.view));
    }
  }

  // Where the caller puts a piece's own values, with kBlock to spare after them.
  float* given_values(const Worker& worker) const { return at<float>(worker, places_[0]); }

  QTOOL_NOINLINE void run(const Piece& piece, Worker& worker) const {
    const size_t count = piece.rows * piece.columns, whole = count / kFormulaChunk * kFormulaChunk;
    Source sources[kMostSlots];
    for (size_t i = 0; i < formula_.slot_count; ++i) sources[i] = open(i, piece, worker);
    worker.holds = piece.matrix;
    evaluate(sources, 0, whole);
    if (whole < count) finish_last_chunk(sources, whole, count, worker);
    for (size_t i = 0; i < formula_.slot_count; ++i) {
      if (modes_[i] == staged && formula_.slots[i].written) move(i, piece, sources[i].data, true);
    }
  }

 private:
  // The first three need one chunk of scratch, and the last two a whole piece.
  enum Mode : uint8_t { temporary, uniform, direct, repeated, staged, given };

  struct Source {
    uint8_t* data;
    size_t step;  // in bytes for each element; 0 if every chunk reads the same place
    bool repeats;  // from row to row, so that only the chunk's column matters
  };

  // The copies of a repeated row that let a chunk start at any column.
  size_t repeats() const { return 1 + divide_up(kFormulaChunk, formula_.columns); }

  static size_t size_of(const View& view) { return view.type == Type::f32 ? 4 : 1; }

  Mode mode_of(const Slot& slot, size_t rows, size_t columns) const {
    const View& view = slot.view;
    if (!view.data) return slot.written ? temporary : given;
    const ptrdiff_t size = ptrdiff_t(size_of(view));
    const bool same_rows = view.stride[2] == 0 || formula_.rows == 1;
    if (same_rows && view.stride[3] == 0 && !slot.written) return uniform;
    const bool has_no_gaps = rows == 1 || view.stride[2] == size * ptrdiff_t(columns);
    if (view.stride[3] == size && has_no_gaps) return direct;
    return same_rows && columns == formula_.columns && !slot.written ? repeated : staged;
  }

  uint8_t* start_of(size_t slot, const Piece& piece) const {
    const View& view = formula_.slots[slot].view;
    return row_of(view, piece.row, piece.matrix) + ptrdiff_t(piece.column) * view.stride[3];
  }

  void move(size_t slot, const Piece& piece, uint8_t* scratch, bool outwards) const {
    const View& view = formula_.slots[slot].view;
    const auto mover = view.type == Type::f32 ? move_rows<float> : move_rows<uint8_t>;
    const ptrdiff_t step = ptrdiff_t(size_of(view)), row = step * ptrdiff_t(piece.columns);
    uint8_t* own = start_of(slot, piece);
    if (outwards) {
      mover(own, view.stride[2], view.stride[3], scratch, row, step, piece.rows, piece.columns);
    } else {
      mover(scratch, row, step, own, view.stride[2], view.stride[3], piece.rows, piece.columns);
    }
  }

  Source open(size_t slot, const Piece& piece, const Worker& worker) const {
    const Slot& own = formula_.slots[slot];
    uint8_t* scratch = at<uint8_t>(worker, places_[slot]);
    const bool is_stale = worker.holds == kNothing || (worker.holds != piece.matrix && own.view.stride[1]);
    switch (modes_[slot]) {
      case temporary:
        return {scratch, 0, false};
      case uniform:
        if (is_stale) move(slot, {piece.matrix, 0, 1, 0, kFormulaChunk}, scratch, false);
        return {scratch, 0, false};
      case direct:
        return {start_of(slot, piece), size_of(own.view), false};
      case repeated:
        if (is_stale) move(slot, {piece.matrix, 0, repeats(), 0, piece.columns}, scratch, false);
        return {scratch, size_of(own.view), true};
      case staged:
        if (!own.written) move(slot, piece, scratch, false);
        break;
      case given:
        break;
    }
    return {scratch, size_of(own.view), false};
  }

  // What is used in place has no room for a whole chunk, so it goes by way of scratch.
  void finish_last_chunk(const Source* sources, size_t first, size_t end, const Worker& worker) const {
    Source spare[kMostSlots];
    for (size_t i = 0; i < formula_.slot_count; ++i) {
      const Source& own = sources[i];
      spare[i] = modes_[i] == direct ? Source{at<uint8_t>(worker, places_[i]), 0, false} : own;
      if (modes_[i] != direct || formula_.slots[i].written) continue;
      memcpy(spare[i].data, own.data + first * own.step, (end - first) * own.step);
    }
    evaluate(spare, first, first + kFormulaChunk);
    for (size_t i = 0; i < formula_.slot_count; ++i) {
      if (modes_[i] != direct || !formula_.slots[i].written) continue;
      const Source& own = sources[i];
      memcpy(own.data + first * own.step, spare[i].data, (end - first) * own.step);
    }
  }

  QTOOL_NOINLINE void evaluate(const Source* sources, size_t first, size_t end) const {
#define QTOOL_BLOCKS(statement)                       \
  QTOOL_UNROLL                                        \
  for (size_t b = 0; b < kChunkBlocks; ++b) {         \
    [[maybe_unused]] float* at = floats + b * kBlock; \
    statement;                                        \
  }                                                   \
  break
// An operand that is one number is loaded only once.
#define QTOOL_WITH_OPERAND(name, result)                 \
  case 2 * Instruction::name:                            \
    QTOOL_BLOCKS(const Block y = block_at(at); x[b] = result); \
  case 2 * Instruction::name + 1: {                      \
    const Block y = all(*floats);                        \
    QTOOL_BLOCKS(x[b] = result);                         \
  }
    struct Decoded {
      uint8_t* data;
      uint8_t step, repeats, action, slot;
    } code[kMostInstructions], *last = code;
    for (const Instruction* own = formula_.code; own != formula_.code + formula_.length; ++own) {
      const Source& source = sources[own->slot];
      const bool is_number = modes_[own->slot] == uniform && own->operation <= Instruction::lower;
      *last++ = {source.data, uint8_t(source.step), source.repeats,
                 uint8_t(2 * own->operation + is_number), own->slot};
    }
    const size_t columns = formula_.columns, advance = kFormulaChunk % columns;
    for (size_t column = first % columns; first < end; first += kFormulaChunk) {
      const size_t places[] = {first, column};
      Block x[kChunkBlocks] = {};
      for (const Decoded* next = code; next != last; ++next) {
        uint8_t* bytes = next->data + places[next->repeats] * next->step;
        float* floats = reinterpret_cast<float*>(bytes);
        switch (next->action) {
          QTOOL_WITH_OPERAND(load, y);
          QTOOL_WITH_OPERAND(add, x[b] + y);
          QTOOL_WITH_OPERAND(subtract, x[b] - y);
          QTOOL_WITH_OPERAND(multiply, x[b] * y);
          QTOOL_WITH_OPERAND(divide, x[b] / y);
          QTOOL_WITH_OPERAND(raise, at_least(y, x[b]));
          QTOOL_WITH_OPERAND(lower, at_most(y, x[b]));
          case 2 * Instruction::store:
            QTOOL_BLOCKS(put(at, x[b]));
          case 2 * Instruction::sigmoid:
            QTOOL_BLOCKS(x[b] = sigmoid(x[b]));
          case 2 * Instruction::load_codes: {
            const uint8_t flip = flip_of(formula_.slots[next->slot].view);
            QTOOL_BLOCKS(x[b] = block_at(bytes + b * kBlock, flip) - all(flip));
          }
          case 2 * Instruction::store_codes: {
            const Narrower narrower(formula_.slots[next->slot].codes);
            QTOOL_BLOCKS(write(bytes + b * kBlock, kBlock, x[b], narrower));
          }
        }
      }
      column += advance;
      if (column >= columns) column -= columns;
    }
#undef QTOOL_WITH_OPERAND
#undef QTOOL_BLOCKS
  }

  const Formula& formula_;
  Mode modes_[kMostSlots];
  size_t places_[kMostSlots];
};

// About a piece's worth, and whole chunks if that is possible.
size_t rows_of_a_piece(size_t rows, size_t columns) {
  size_t unit = kFormulaChunk;
  for (size_t rest = columns; unit > 1 && rest % 2 == 0; rest /= 2) unit /= 2;
  const size_t fitting = greater<size_t>(kPiece / columns, 1);
  return lesser(rows, fitting < unit ? fitting : fitting / unit * unit);
}

void pointwise(const Formula& job, Pool& pool) {
  const size_t columns = lesser(job.columns, kPiece), cuts = divide_up(job.columns, columns);
  const size_t rows = rows_of_a_piece(job.rows, columns), runs = divide_up(job.rows, rows);
  Layout layout;
  const Evaluator evaluator(job, rows, columns, layout);
  parallel_rows(pool, job.matrices * runs * cuts, rows * columns, layout.size,
                [&](size_t task, size_t end, Worker& worker) {
                  for (; task < end; ++task) {
                    const size_t row = task / cuts % runs * rows, column = task % cuts * columns;
                    evaluator.run({task / cuts / runs, row, lesser(rows, job.rows - row), column,
                                   lesser(columns, job.columns - column)},
                                  worker);
                  }
                });
}
