// The entries of one worker's key-value cache. Each is freed when nothing leads back to it, so the
// hypotheses that a beam drops soon take no room.
#pragma once

#include "transformer.h"

class Cache {
 public:
  Cache(const Transformer& model, char* start, char* stop)
      : entry_bytes(sizeof(Entry) + round_up(8 * model.decoder.layers * model.width, 64)),
        entries((stop - start) / entry_bytes),
        untouched(start) {}

  Size capacity() const { return entries; }
  Size available() const { return entries - used; }

  // The caller holds the new entry, which takes over the caller's hold on `previous`.
  Entry* append(Entry* previous, int32_t token) {
    Entry* entry = freed;
    if (entry) {
      freed = entry->previous;
    } else {
      entry = reinterpret_cast<Entry*>(untouched), untouched += entry_bytes;
    }
    *entry = {previous, token, previous ? previous->position + 1 : 0, 1};
    used++;
    return entry;
  }

  static void hold(Entry* entry) { entry->holders++; }

  void release(Entry* entry) {
    while (entry && --entry->holders == 0) {
      Entry* previous = entry->previous;
      entry->previous = freed, freed = entry, used--;
      entry = previous;
    }
  }

 private:
  const Size entry_bytes, entries;
  char* untouched;
  Entry* freed = nullptr;
  Size used = 0;
};
