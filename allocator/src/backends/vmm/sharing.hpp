// Passes free memory on the card from other streams to one that lacks it.
//
// Programs use a block on a second stream without `record_stream`, and count on only the first
// stream ever reusing it. So a hole may change streams only behind the work of every stream.
#pragma once

#include "backends/vmm/heap.hpp"

namespace autotune {

// Takes about `bytes`, in whole pages that the device has finished with, so that no stream waits
// and none pins another's pages. With `in_one_piece` they come from one hole, or not at all.
// Each function says whether it took anything.
bool take_finished_pages(Heap& heap, Stream stream, Bytes bytes, bool in_one_piece,
                         at_capture capture);

// Takes `bytes` if one hole has them, and otherwise every hole. The device must be idle.
bool take_any_holes(Heap& heap, Stream stream, Bytes bytes);

// The same on a busy device: `stream` then waits for all the work that is queued by now.
bool take_holes_behind_wait(Device& device, Heap& heap, Stream stream, Bytes bytes);

}  // namespace autotune
