#include "traces/pickle_check.hpp"

#include <string>
#include <vector>

#include "common.hpp"

namespace autotune {
namespace {

// Follows the unpickler's stack, keeping of each value only whether it is harmless as a key.
class Checker {
 public:
  explicit Checker(std::string_view pickle) : rest_(pickle) {}

  std::size_t bytes_left() const { return rest_.size(); }

  // Returns false at the end of the pickle. The names are those of Python's pickletools.
  bool step() {
    switch (const auto opcode = static_cast<unsigned char>(number(1))) {
        // clang-format off
      case 0x80: skip(1); break;                             // PROTO
      case 0x95: frame(number(8)); break;                    // FRAME
      case 'N': case 0x88: case 0x89: push(true); break;     // NONE, NEWTRUE, NEWFALSE
      case 'K': scalar(1, true); break;                      // BININT1
      case 'M': scalar(2, true); break;                      // BININT2
      case 'J': scalar(4, true); break;                      // BININT
      case 'G': scalar(8, false); break;                     // BINFLOAT
      case 0x8a: scalar(number(1), false); break;            // LONG1
      case 0x8c: case 'C': scalar(number(1), true); break;   // SHORT_BINUNICODE, SHORT_BINBYTES
      case 'X': case 'B': scalar(number(4), true); break;    // BINUNICODE, BINBYTES
      case ']': case '}': case ')': container(); break;      // EMPTY_LIST, EMPTY_DICT, EMPTY_TUPLE
      case 0x85: case 0x86: case 0x87:                       // TUPLE1, TUPLE2, TUPLE3
        pop_to(below_top(opcode - 0x84)); container(); break;
      case 't': pop_to(pop_mark()); container(); break;      // TUPLE
      case '(': mark(); break;                               // MARK
      case '0': case 'a': pop_to(below_top(1)); break;       // POP, APPEND
      case '1': case 'e': pop_to(pop_mark()); break;         // POP_MARK, APPENDS
      case 's': set_items(below_top(2)); break;              // SETITEM
      case 'u': set_items(pop_mark()); break;                // SETITEMS
      case 0x94: put(memo_.size()); break;                   // MEMOIZE
      case 'q': put(number(1)); break;                       // BINPUT
      case 'r': put(number(4)); break;                       // LONG_BINPUT
      case 'h': get(number(1)); break;                       // BINGET
      case 'j': get(number(4)); break;                       // LONG_BINGET
      case '.': return false;                                // STOP
      case 'c': case 0x93: case 'i': case 'o': case 'R': case 'b': case 0x81: case 0x92:
      case 0x82: case 0x83: case 0x84: case 'P': case 'Q':
        // clang-format on
        throw BadInput(
            "the pickle names a class or function, and loading it could run code. "
            "A memory snapshot holds plain data only");
      default:
        throw BadInput("the pickle holds something that no memory snapshot does (opcode " +
                       std::to_string(opcode) + ")");
    }
    return true;
  }

 private:
  static void require(bool holds, const char* fault = "the pickle is damaged") {
    if (!holds) throw BadInput(fault);
  }

  std::string_view skip(std::uint64_t bytes) {
    require(bytes <= rest_.size(), "the pickle is cut short");
    // Python reads past the end of a frame differently, so that we would vet other opcodes.
    require(frame_left_ == 0 || bytes <= frame_left_);
    if (frame_left_ != 0) frame_left_ -= bytes;
    const std::string_view skipped = rest_.substr(0, bytes);
    rest_.remove_prefix(bytes);
    return skipped;
  }

  void frame(std::uint64_t bytes) {
    require(bytes <= rest_.size(), "the pickle is cut short");
    require(frame_left_ == 0);
    frame_left_ = bytes;
  }

  std::uint64_t number(std::size_t bytes) {
    const std::string_view digits = skip(bytes);
    std::uint64_t value = 0;
    while (bytes != 0) value = value << 8 | static_cast<unsigned char>(digits[--bytes]);
    return value;
  }

  void push(bool is_key) {
    require(stack_.size() < kMaxPickleStack, "the pickle passes the limit of open values");
    stack_.push_back(is_key);
  }

  void scalar(std::uint64_t bytes, bool is_key) {
    skip(bytes);
    push(is_key);
  }

  void container() {
    require(++containers_ <= kMaxPickleContainers,
            "the pickle passes the limit of 30 million lists and dictionaries");
    push(false);
  }

  void mark() {
    require(marks_.size() < kMaxPickleStack, "the pickle passes the limit of open values");
    marks_.push_back(stack_.size());
  }

  std::size_t pop_mark() {
    require(!marks_.empty());
    const std::size_t height = marks_.back();
    marks_.pop_back();
    return height;
  }

  std::size_t below_top(std::size_t values) const {
    require(stack_.size() >= values + (marks_.empty() ? 0 : marks_.back()));
    return stack_.size() - values;
  }

  void pop_to(std::size_t height) { stack_.resize(height); }

  void set_items(std::size_t first) {
    for (std::size_t key = first; key < stack_.size(); key += 2) {
      require(stack_[key], "a dictionary has a key that is no string or small integer");
    }
    pop_to(first);
  }

  void put(std::uint64_t index) {
    require(index == memo_.size());
    memo_.push_back(stack_[below_top(1)]);
  }

  void get(std::uint64_t index) {
    require(index < memo_.size());
    push(memo_[index]);
  }

  std::string_view rest_;
  std::uint64_t frame_left_ = 0;
  std::vector<bool> stack_, memo_;
  std::vector<std::size_t> marks_;
  std::size_t containers_ = 0;
};

}  // namespace

void check_pickle(std::string_view pickle) {
  Checker checker(pickle);
  try {
    while (checker.step()) {
    }
  } catch (const BadInput& error) {
    throw BadInput("byte " + std::to_string(pickle.size() - checker.bytes_left()) + ": " +
                   error.what());
  }
}

}  // namespace autotune
