// Lets a program keep idle models in the memory that nothing else needs.
#pragma once

#include <cstdint>
#include <memory>

namespace onnxd {

// Unlike a Reclaimable, it is called with no lock of the budget held, so it may destroy models.
// Thread-safe.
class Evictor {
 public:
  virtual ~Evictor() = default;

  // About how many bytes eviction could free now.
  virtual int64_t EvictableBytes() = 0;
  // Frees the memory that is least worth keeping. Returns false if there is none.
  virtual bool EvictOne() = 0;
};

// While `evictor` lives, Reservation::Make evicts before it fails.
void SetEvictor(std::weak_ptr<Evictor> evictor);

// The part of the budget that is unused, or that eviction could free now.
int64_t ObtainableMemory();

// What all Reclaimables hold now.
int64_t ReclaimableMemory();

}  // namespace onnxd
