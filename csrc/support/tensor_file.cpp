#include "support/tensor_file.h"

#include <c10/util/error.h>
#include <c10/util/safe_numerics.h>

#include <array>
#include <bit>
#include <cerrno>
#include <cstring>
#include <fstream>
#include <iomanip>
#include <sstream>
#include <utility>

#include "support/draft_file.h"
#include "support/json.h"

namespace torch_knn {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr int64_t kPieceBytes = 16 << 20;
// An index's header has about a thousand.
constexpr uint64_t kMaxHeaderBytes = 1 << 20;

// Table i has the effect of a byte that i more bytes follow.
constexpr auto kCrcTables = [] {
  std::array<std::array<uint32_t, 256>, 8> tables = {};
  for (uint32_t byte = 0; byte < 256; ++byte) {
    uint32_t value = byte;
    for (auto& table : tables) {
      for (int bit = 0; bit < 8; ++bit) value = (value >> 1U) ^ ((value & 1U) * 0xedb88320U);
      table[byte] = value;
    }
  }
  return tables;
}();

// zlib's CRC-32, eight bytes a step.
class Crc32 {
 public:
  void add(std::string_view bytes) {
    for (; bytes.size() >= 8; bytes.remove_prefix(8)) {
      uint64_t word = 0;
      std::memcpy(&word, bytes.data(), 8);
      word ^= std::exchange(state_, 0);
      for (size_t i = 0; i < 8; ++i) state_ ^= kCrcTables[7 - i][(word >> (8 * i)) & 0xffU];
    }
    for (const char byte : bytes) {
      state_ = (state_ >> 8U) ^ kCrcTables[0][(state_ ^ static_cast<uint8_t>(byte)) & 0xffU];
    }
  }

  std::string hexadecimal() const {
    std::ostringstream text;
    text << std::hex << std::setfill('0') << std::setw(8) << ~state_;
    return text.str();
  }

 private:
  uint32_t state_ = UINT32_MAX;
};

std::vector<int64_t> shape_of(const StoredTensor& tensor) {
  std::vector<int64_t> shape = tensor.values.sizes().vec();
  if (tensor.rows.defined()) shape[0] = tensor.rows.numel();
  return shape;
}

std::string list_of(const std::vector<int64_t>& numbers) {
  return c10::str(at::IntArrayRef(numbers));
}

void for_each_piece(const StoredTensor& tensor, c10::function_ref<void(std::string_view)> take) {
  const bool is_chosen = tensor.rows.defined();
  const at::Tensor values = is_chosen ? tensor.values : tensor.values.reshape(-1);
  const int64_t count = is_chosen ? tensor.rows.numel() : values.numel();
  if (count == 0) return;
  const int64_t run = kPieceBytes / static_cast<int64_t>(values[0].nbytes()) + 1;
  for (int64_t first = 0; first < count; first += run) {
    const at::Tensor part = (is_chosen ? tensor.rows : values).slice(0, first, first + run);
    const at::Tensor piece = (is_chosen ? values.index_select(0, part) : part).cpu().contiguous();
    take({static_cast<const char*>(piece.const_data_ptr()), piece.nbytes()});
  }
}

std::string checksum_of(const TensorFile& file) {
  Crc32 total;
  total.add(file.content);
  for (const auto& [name, tensor] : file.tensors) {
    const int64_t bits = 8 * tensor.values.element_size();
    total.add(c10::str(name, " torch.int", bits, " ", list_of(shape_of(tensor))));
    for_each_piece(tensor, [&](std::string_view piece) { total.add(piece); });
  }
  return total.hexadecimal();
}

// Checks the entry against the `room` that the file has for data, before it allocates.
at::Tensor read_tensor(std::istream& stream, const Json& entry, int64_t start, int64_t room) {
  const std::string& dtype = entry["dtype"].text();
  TORCH_CHECK(dtype == "I32" || dtype == "I64", "it holds a tensor of type ", dtype);
  std::vector<int64_t> shape;
  uint64_t bytes = dtype == "I32" ? 4 : 8;
  bool is_possible = true;
  for (const Json& size : entry["shape"].items()) {
    shape.push_back(size.integer());
    is_possible &= shape.back() >= 0 &&
                   !c10::mul_overflows(bytes, static_cast<uint64_t>(shape.back()), &bytes);
  }
  const std::vector<Json>& offsets = entry["data_offsets"].items();
  TORCH_CHECK(is_possible && !shape.empty() && offsets.size() == 2, "a tensor has no proper shape");
  const int64_t begin = offsets[0].integer();
  const int64_t end = offsets[1].integer();
  TORCH_CHECK(0 <= begin && begin <= end && end <= room && std::cmp_equal(end - begin, bytes),
              "it is cut short, or a tensor does not fit its place");
  at::Tensor tensor = at::empty(shape, dtype == "I32" ? at::kInt : at::kLong);
  stream.seekg(start + begin).read(static_cast<char*>(tensor.mutable_data_ptr()), end - begin);
  TORCH_CHECK(stream.good(), "reading it failed");
  return tensor;
}

}  // namespace

void TensorFile::write(const std::filesystem::path& path) const {
  std::string header = c10::str(R"({"__metadata__":{"kind":)", Json::quote(kind), R"(,"format":")",
                                format, R"(","checksum":")", checksum_of(*this), R"(","content":)",
                                Json::quote(content), "}");
  std::vector<const StoredTensor*> in_order;
  int64_t end = 0;
  // Widest first, so that every tensor is aligned.
  for (const int64_t size : {8, 4}) {
    for (const auto& [name, tensor] : tensors) {
      if (tensor.values.element_size() != size) continue;
      const int64_t begin = end;
      end += size * c10::multiply_integers(shape_of(tensor));
      header +=
          c10::str(",", Json::quote(name), R"(:{"dtype":"I)", 8 * size, R"(","shape":)",
                   list_of(shape_of(tensor)), R"(,"data_offsets":)", list_of({begin, end}), "}");
      in_order.push_back(&tensor);
    }
  }
  header += '}';
  header.append(-header.size() % 8, ' ');

  DraftFile draft(path);
  const auto length = std::bit_cast<std::array<char, 8>>(uint64_t{header.size()});
  draft.write({length.data(), length.size()});
  draft.write(header);
  for (const StoredTensor* tensor : in_order) {
    for_each_piece(*tensor, [&](std::string_view piece) { draft.write(piece); });
  }
  draft.commit();
}

TensorFile TensorFile::read(const std::filesystem::path& path, std::string_view kind,
                            int64_t newest_format) {
  std::error_code error;
  const auto size = static_cast<int64_t>(std::filesystem::file_size(path, error));
  TORCH_CHECK(!error, error.message());
  std::ifstream stream(path, std::ios::binary);
  TORCH_CHECK(stream.is_open(), c10::utils::str_error(errno));
  uint64_t length = 0;
  stream.read(reinterpret_cast<char*>(&length), sizeof(length));
  std::string text(std::min(length, kMaxHeaderBytes), ' ');
  stream.read(text.data(), std::ssize(text));
  TORCH_CHECK(stream.good() && length == text.size(), "it is cut short, or no torch_knn file");

  const Json header = Json::parse(text);
  const Json& metadata = header["__metadata__"];
  TensorFile file = {
      metadata["kind"].text(), metadata["format"].integer(), metadata["content"].text(), {}};
  TORCH_CHECK(file.kind == kind, "it must hold a ", kind, ", got ", file.kind);
  TORCH_CHECK(file.format >= 1 && file.format <= newest_format, "it has format ", file.format,
              ", and this torch_knn reads formats up to ", newest_format,
              ". It needs a newer torch_knn.");
  const int64_t start = 8 + std::ssize(text);
  int64_t unread = size - start;
  for (const std::string& name : header.keys()) {
    if (name == "__metadata__") continue;
    const at::Tensor tensor = read_tensor(stream, header[name], start, size - start);
    unread -= static_cast<int64_t>(tensor.nbytes());
    TORCH_CHECK(unread >= 0, "its tensors overlap");
    file.tensors[name] = {tensor, {}};
  }
  TORCH_CHECK(metadata["checksum"].text() == checksum_of(file), "its checksum does not match");
  return file;
}

}  // namespace torch_knn
