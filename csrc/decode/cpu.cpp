// Decodes the packets of a clip without the GIL: at thousands of clips per second, acquiring it for each packet would
// stall the decoding threads and the training thread. It calls PyAV's FFmpeg through function pointers.
#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <vector>

#include "common/kernel.h"

using namespace fastvar;

namespace {

// The leading members of FFmpeg's public structures. FFmpeg allocates them, so their full sizes do not matter.
struct CodecParameters { int type, id; uint32_t tag; const uint8_t* extradata; int extradata_size; };
struct Packet { void* buffer; int64_t pts, dts; const uint8_t* data; int size; };
struct Frame {
  uint8_t* data[8];
  int line_size[8];
  uint8_t** extended_data;
  int width, height, sample_count, format;
  int unused[4];
  int64_t pts;
};

struct FFmpegFunctions {
  void* (*find_decoder)(const char*);
  void* (*alloc_context)(void*);
  void (*free_context)(void**);
  CodecParameters* (*alloc_parameters)();
  void (*free_parameters)(CodecParameters**);
  int (*parameters_to_context)(void*, const CodecParameters*);
  int (*set_options)(void*, const char*, const char*, const char*);
  int (*set_integer)(void*, const char*, int64_t, int);
  int (*open)(void*, void*, void*);
  int (*send_packet)(void*, const Packet*);
  int (*receive_frame)(void*, Frame*);
  void (*flush)(void*);
  Packet* (*alloc_packet)();
  void (*free_packet)(Packet**);
  Frame* (*alloc_frame)();
  void (*free_frame)(Frame**);
};

enum DiscardMode { kDiscardNone = 0, kDiscardNonReference = 8, kDiscardAll = 48 };  // AVDiscard

template <class T> T get_element(const Tensor& column, int64_t row) { return column.as<T>()[row * column.stride[0]]; }

// Reads packets from a buffer, or from a file with read-ahead.
class PacketReader {
 public:
  PacketReader(const Tensor& path, const Tensor& buffer) {
    if (path.data) descriptor_ = open(path.as<char>(), O_RDONLY | O_CLOEXEC);
    else bytes_.assign(buffer.as<uint8_t>(), buffer.as<uint8_t>() + (end_ = buffer.size[0]));
  }
  ~PacketReader() {
    if (descriptor_ >= 0) close(descriptor_);
  }

  // Returns `size` bytes at `offset`, or null after a short read. Read-ahead stops at `end_offset`.
  const uint8_t* read(int64_t offset, int64_t size, int64_t end_offset) {
    if (offset < start_ || offset + size > end_) {
      const size_t length = std::max(size, std::min(kReadAheadBytes, end_offset - offset));
      if (bytes_.size() < length) bytes_.resize(length);
      start_ = offset;
      end_ = offset + pread(descriptor_, bytes_.data(), length, offset);
    }
    return offset + size <= end_ ? bytes_.data() + (offset - start_) : nullptr;
  }

 private:
  static constexpr int64_t kReadAheadBytes = 128 << 10;
  int descriptor_ = -1;
  int64_t start_ = 0, end_ = 0;
  std::vector<uint8_t> bytes_;
};

class Decoder {
 public:
  explicit Decoder(const FFmpegFunctions& av) : av_(av), packet_(av.alloc_packet()), frame_(av.alloc_frame()) {}
  ~Decoder() {
    av_.free_context(&context_);
    av_.free_packet(&packet_);
    av_.free_frame(&frame_);
  }

  bool open(const char* name, const char* options, const CodecParameters& source) {
    void* codec = av_.find_decoder(name);
    context_ = av_.alloc_context(codec);
    CodecParameters* parameters = av_.alloc_parameters();
    if (!(context_ && parameters && packet_ && frame_)) throw std::bad_alloc();
    parameters->type = source.type, parameters->id = source.id, parameters->tag = source.tag;
    parameters->extradata = source.extradata_size ? source.extradata : nullptr;
    parameters->extradata_size = source.extradata_size;
    const int status = av_.parameters_to_context(context_, parameters);
    parameters->extradata = nullptr;  // owned by the caller
    av_.free_parameters(&parameters);
    return status >= 0 && av_.set_options(context_, options, "=", ":") >= 0 && av_.open(context_, codec, nullptr) >= 0;
  }

  // Decoding errors are ignored: the caller validates the frame count and the checksums.
  template <class OnFrame>
  void decode_packet(const uint8_t* data, int64_t size, int64_t packet_index, DiscardMode discard_mode,
                     OnFrame on_frame) {
    if (discard_mode != discard_mode_) av_.set_integer(context_, "skip_frame", discard_mode_ = discard_mode, 0);
    packet_->data = data, packet_->size = size, packet_->pts = packet_index;
    av_.send_packet(context_, packet_);
    while (av_.receive_frame(context_, frame_) >= 0) on_frame(*frame_);
  }

  template <class OnFrame> void flush_frames(OnFrame on_frame) {
    av_.send_packet(context_, nullptr);
    while (av_.receive_frame(context_, frame_) >= 0) on_frame(*frame_);
    av_.flush(context_);
  }

 private:
  const FFmpegFunctions& av_;
  void* context_ = nullptr;
  Packet* packet_;
  Frame* frame_;
  DiscardMode discard_mode_ = kDiscardNone;
};

struct PacketRange { int first, last; };

// Returns the packet ranges that the frames depend on, with adjacent ranges merged. `key_packets` is non-decreasing.
std::vector<PacketRange> merge_packet_ranges(const Tensor& key_packets, const Tensor& frame_packets) {
  std::vector<PacketRange> ranges;
  for (int64_t row = 0; row < key_packets.size[0]; ++row) {
    const PacketRange range{get_element<int32_t>(key_packets, row), get_element<int32_t>(frame_packets, row)};
    if (ranges.empty() || range.first > ranges.back().last + 1) ranges.push_back(range);
    else ranges.back().last = std::max(ranges.back().last, range.last);
  }
  return ranges;
}

void copy_plane(const Frame& frame, int plane, const Tensor& out, int64_t row) {
  for (int64_t y = 0; y < out.size[1]; ++y)
    std::memcpy(out.as<uint8_t>() + row * out.stride[0] + y * out.stride[1],
                frame.data[plane] + y * frame.line_size[plane], out.size[2]);
}

// Decodes the frames of `frame_packets`, starting at `key_packets`, into y, u and v: uint8 [N, h, w, 1].
// `offsets` and `sizes` locate each packet in the file at `path`, or in `buffer`. Non-reference frames are skipped,
// except in the `lead_count` packets before a requested one. Returns the number of leading frames that were decoded.
int64_t decode_frames(Tensor functions, Tensor path, Tensor buffer, Tensor offsets, Tensor sizes, Tensor key_packets,
                      Tensor frame_packets, Tensor name, Tensor options, int64_t id, int64_t tag, Tensor extradata,
                      int64_t format, int64_t lead_count, Tensor y, Tensor u, Tensor v) {
  Decoder decoder(*functions.as<FFmpegFunctions>());
  const CodecParameters parameters{0, int(id), uint32_t(tag), extradata.as<uint8_t>(), int(extradata.size[0])};
  if (!decoder.open(name.as<char>(), options.as<char>(), parameters)) return 0;

  const int64_t frame_count = frame_packets.size[0];
  int64_t decoded_count = 0;
  const auto on_frame = [&](const Frame& frame) {
    if (frame.format != format || frame.height != y.size[1] || frame.width != y.size[2]) return;
    if (decoded_count == frame_count || frame.pts != get_element<int32_t>(frame_packets, decoded_count)) return;
    copy_plane(frame, 0, y, decoded_count);
    copy_plane(frame, 1, u, decoded_count);
    copy_plane(frame, 2, v, decoded_count);
    ++decoded_count;
  };
  std::vector<int> requested(frame_count);
  for (int64_t row = 0; row < frame_count; ++row) requested[row] = get_element<int32_t>(frame_packets, row);
  std::sort(requested.begin(), requested.end());

  PacketReader reader(path, buffer);
  const auto decode_range = [&](PacketRange range, DiscardMode default_mode) {
    const int64_t end_offset = get_element<int64_t>(offsets, range.last) + get_element<int64_t>(sizes, range.last);
    for (int packet_index = range.first; packet_index <= range.last; ++packet_index) {
      const int64_t size = get_element<int64_t>(sizes, packet_index);
      const auto next = std::lower_bound(requested.begin(), requested.end(), packet_index);
      const DiscardMode discard_mode =
          next != requested.end() && *next - packet_index <= lead_count ? kDiscardNone : default_mode;
      if (const uint8_t* data = reader.read(get_element<int64_t>(offsets, packet_index), size, end_offset))
        decoder.decode_packet(data, size, packet_index, discard_mode, on_frame);
    }
    decoder.flush_frames(on_frame);
  };
  const std::vector<PacketRange> ranges = merge_packet_ranges(key_packets, frame_packets);
  if (frame_count && ranges[0].first > 0)
    decode_range({0, 0}, kDiscardAll);  // for headers that only the first packet has
  for (const PacketRange range : ranges) decode_range(range, kDiscardNonReference);
  return decoded_count;
}

}  // namespace

FASTVAR_KERNEL(decode_frames);
