#include "device/host.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <string>

namespace autotune {
namespace {

constexpr Bytes kSparseFileBytes = Bytes{1} << 50;
constexpr int kReservation = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

void check(bool succeeded, const char* call) {
  if (!succeeded) throw DriverError(std::string(call) + ": " + std::strerror(errno));
}

void* pointer(Address address) { return reinterpret_cast<void*>(address); }

}  // namespace

HostDevice::HostDevice(Bytes capacity_bytes)
    : SimulatedDevice(capacity_bytes), file_(memfd_create("autotune", MFD_CLOEXEC)) {
  check(file_ >= 0 && ftruncate(file_, kSparseFileBytes) == 0, "memfd_create");
}

HostDevice::~HostDevice() { close(file_); }

Address HostDevice::place_range(Bytes bytes) {
  bytes = round_up(bytes, kGranularity);
  void* loose = mmap(nullptr, bytes + kGranularity, PROT_NONE, kReservation, -1, 0);
  check(loose != MAP_FAILED, "mmap");
  const auto start = reinterpret_cast<Address>(loose);
  const Address base = round_up(start, kGranularity);
  if (base != start) munmap(loose, base - start);
  munmap(pointer(base + bytes), kGranularity - (base - start));
  return base;
}

void HostDevice::remove_range(Address base, Bytes bytes) {
  check(munmap(pointer(base), round_up(bytes, kGranularity)) == 0, "munmap");
}

int HostDevice::export_page(PageHandle page) {
  const int again = open(("/proc/self/fd/" + std::to_string(file_)).c_str(), O_RDWR | O_CLOEXEC);
  check(again >= 0 && lseek(again, static_cast<off_t>(page), SEEK_SET) >= 0, "open");
  return again;
}

PageHandle HostDevice::import_page(int descriptor, Bytes bytes) {
  const PageHandle page = create_page(bytes);
  imported_[page] = dup(descriptor);
  return page;
}

void HostDevice::attach(Address address, Bytes bytes, PageHandle page) {
  const auto imported = imported_.find(page);
  const int file = imported == imported_.end() ? file_ : imported->second;
  const off_t offset = file == file_ ? static_cast<off_t>(page) : lseek(file, 0, SEEK_CUR);
  check(mmap(pointer(address), bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file,
             offset) != MAP_FAILED,
        "mmap");
}

void HostDevice::detach(Address address, Bytes bytes) {
  check(mmap(pointer(address), bytes, PROT_NONE, kReservation | MAP_FIXED, -1, 0) != MAP_FAILED,
        "mmap");
}

void HostDevice::discard(PageHandle page, Bytes bytes) {
  if (const auto imported = imported_.extract(page)) close(imported.mapped());
  check(fallocate(file_, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, static_cast<off_t>(page),
                  static_cast<off_t>(round_up(bytes, kGranularity))) == 0,
        "fallocate");
}

}  // namespace autotune
