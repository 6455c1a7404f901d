// Beam search by the rules of search/_beam_search.py, which takes in sentences as others end.
//
// Each worker thread searches sentences of its own, so no thread waits for another.
#pragma once

#include <atomic>
#include <list>

#include "transformer.h"

// The fields of `_SearchCall` in models/transformer/_compiled_search.py.
struct SearchCall {
  const Transformer* model;
  Size sentences, beam, n_best, end;
  Size may_be_empty, prompt_length;
  double length_penalty;
  const int32_t* prompt;  // the start token and any forced ones, which are not scored
  const int32_t* sources;
  const int64_t *source_starts, *target_starts;  // a target has as many places as its limit
  const uint8_t* banned;                         // for each class
  int32_t* targets;       // `n_best` for each sentence, to be written; or one to be scored
  int32_t* lengths;       // (sentences, n_best)
  float* scores;          // the same, or null if targets are to be scored
  float* token_scores;    // of each token of the given targets
  Size workers, threads;  // `threads` is for each worker
  Size rows, capacity;    // the most hypotheses of a worker, and the most rows in its buffers
  char* scratch;
  Size scratch_bytes;  // for each worker
};

namespace search {

struct Candidate {
  float score;
  int32_t token;
  Entry* parent;
};

struct Sentence {
  Size index, reserved, step = 0;
  Size prompted = 1;  // the prompt's tokens that have been taken
  Entry *source = nullptr, *owned = nullptr;
  std::vector<Candidate> running;  // the best first
  float ceiling = INFINITY;        // see `_Ended`
};

// A hypothesis's softmax and best classes, gathered as its logits go by.
struct Tally {
  float top = -INFINITY, total = 0, expected = 0;
  int32_t target = -1, count = 0;
  bool may_end = true;

  float log_probability(float logit) const { return logit - top - std::log(total); }
};

constexpr Size entry_bytes(const Transformer& model) {
  return sizeof(Entry) + round_up(8 * model.decoder.layers * model.width, 64);
}

// Its scratch memory holds the buffers, the cache and the candidates, as `scratch_bytes` counts.
class Worker {
 public:
  Worker(const SearchCall& call, std::atomic<Size>& next, char* scratch, Interrupts& interrupts)
      : call(call),
        next(next),
        interrupts(interrupts),
        width(call.beam + 1),
        size(entry_bytes(*call.model)),
        forward(*call.model, call.capacity, reinterpret_cast<float*>(scratch), call.threads,
                interrupts) {
    untouched = scratch + 4 * Forward::floats(*call.model, call.capacity);
    best = reinterpret_cast<Candidate*>(scratch + call.scratch_bytes) - call.rows * width;
    unreserved = (reinterpret_cast<char*>(best) - untouched) / size;
  }

  void run() {
    for (admit(); !sentences.empty() && !interrupts.have_come(); admit()) step();
  }

 private:
  const SearchCall& call;
  std::atomic<Size>& next;
  Interrupts& interrupts;
  const Size width, size;  // one candidate more than the beam, since one may be the end
  Forward forward;
  char* untouched;
  Entry* released = nullptr;
  Size unreserved;
  Candidate* best;  // (rows, width)
  std::list<Sentence> sentences;
  std::vector<Row> rows;
  std::vector<Tally> tallies;
  std::vector<Candidate> ranked;

  Size source_length(Size index) const {
    return call.source_starts[index + 1] - call.source_starts[index];
  }
  Size limit(Size index) const { return call.target_starts[index + 1] - call.target_starts[index]; }

  Entry* append(Sentence& sentence, Entry* previous, int32_t token) {
    Entry* entry = released;
    if (entry) {
      released = entry->next_owned;
    } else {
      entry = reinterpret_cast<Entry*>(untouched), untouched += size;
    }
    *entry = {previous, sentence.owned, token, previous ? previous->position + 1 : 0};
    return sentence.owned = entry;
  }

  // Take and encode the next sentences, while the cache has room for each to reach its limit.
  void admit() {
    Size room = call.rows / call.beam, held = sentences.size();
    if (held && 8 * (room - held) < room) return;  // the encoder is faster on several
    rows.clear();
    for (Size index = next; held < room && index < call.sentences; index = next) {
      const Size length = source_length(index);
      const Size need = length + call.prompt_length + (limit(index) - 1) * call.beam;
      if (need > unreserved) break;
      if (!next.compare_exchange_strong(index, index + 1)) continue;
      if (Size(rows.size()) + length > call.capacity) encode();
      Sentence& sentence = sentences.emplace_back(Sentence{index, need});
      sentence.running = {{0, call.prompt[0], nullptr}};
      unreserved -= need, held++;
      for (Size i = 0; i < length; i++) {
        sentence.source =
            append(sentence, sentence.source, call.sources[call.source_starts[index] + i]);
        rows.push_back({sentence.source});
      }
      for (auto row = rows.end() - length; row < rows.end(); row++) row->source = sentence.source;
    }
    if (!rows.empty()) encode();
  }

  void encode() {
    forward.encode(rows.data(), rows.size());
    rows.clear();
  }

  void step() {
    rows.clear(), tallies.clear();
    for (Sentence& sentence : sentences) {
      Tally tally{.may_end = sentence.step > 0 || call.may_be_empty};
      if (!call.scores)
        tally.target = call.targets[call.target_starts[sentence.index] + sentence.step];
      for (const Candidate& each : sentence.running) {
        rows.push_back({append(sentence, each.parent, each.token), sentence.source});
        tallies.push_back(tally);
      }
    }
    forward.decode(rows.data(), rows.size(), [this](auto... logits) { take(logits...); });
    if (interrupts.have_come()) return;  // the logits may be incomplete
    Size row = 0;
    sentences.remove_if([&](Sentence& sentence) {
      Size first_row = row;
      row += sentence.running.size();
      if (sentence.prompted < call.prompt_length) {
        sentence.running = {{0, call.prompt[sentence.prompted++], rows[first_row].own}};
        return false;
      }
      sentence.step++;
      if (!(call.scores ? choose(sentence, first_row) : follow(sentence, first_row))) return false;
      while (Entry* entry = sentence.owned) {
        sentence.owned = entry->next_owned, entry->next_owned = released, released = entry;
      }
      unreserved += sentence.reserved;
      return true;
    });
  }

  void take(Size row, Size first_class, const float* logits, Size classes) {
    Tally& tally = tallies[row];
    const float most = row_maximum(logits, classes), top = std::max(tally.top, most);
    Floats powers = {};
    across(classes, EACH(i, n) { powers += first(exponential(load(logits + i, n) - top), n, 0); });
    tally.total = tally.total * exponential(splat(tally.top - top))[0] + sum(powers),
    tally.top = top;
    if (!call.scores) {
      if (Size i = tally.target - first_class; 0 <= i && i < classes) tally.expected = logits[i];
      return;
    }
    Candidate* own = best + row * width;
    float floor = tally.count == width ? own[width - 1].score : -INFINITY;
    if (most <= floor) return;
    across(classes, EACH(start, n) {
      for (uint32_t lanes = lanes_above(first(load(logits + start, n), n, -INFINITY), floor); lanes;
           lanes &= lanes - 1) {
        Size i = start + __builtin_ctz(lanes), token = first_class + i;
        if (logits[i] <= floor || call.banned[token] || (token == call.end && !tally.may_end))
          continue;
        Size place = tally.count < width ? tally.count++ : width - 1;
        for (; place && own[place - 1].score < logits[i]; place--) own[place] = own[place - 1];
        own[place] = {logits[i], int32_t(token), rows[row].own};
        if (tally.count == width) floor = own[width - 1].score;
      }
    });
  }

  // Score the next token of a given target, and return whether it was the last.
  bool follow(Sentence& sentence, Size row) {
    const Tally& tally = tallies[row];
    call.token_scores[call.target_starts[sentence.index] + sentence.step - 1] =
        tally.log_probability(tally.expected);
    sentence.running = {{0, tally.target, rows[row].own}};
    return sentence.step == limit(sentence.index);
  }

  // Choose the next beam, and return whether the sentence is finished.
  bool choose(Sentence& sentence, Size row) {
    ranked.clear();
    auto is_better = [](const Candidate& a, const Candidate& b) { return a.score > b.score; };
    for (const Candidate& parent : sentence.running) {
      for (Size i = 0; i < tallies[row].count; i++) {
        Candidate each = best[row * width + i];
        each.score = parent.score + tallies[row].log_probability(each.score);
        // At most half of the best two beams' worth end, so that is enough to go on with.
        bool is_full = Size(ranked.size()) == 2 * call.beam;
        if (!(each.score > (is_full ? ranked.back().score : -INFINITY))) break;
        if (is_full) ranked.pop_back();
        ranked.insert(std::upper_bound(ranked.begin(), ranked.end(), each, is_better), each);
      }
      row++;
    }

    const float length = std::pow(double(sentence.step), call.length_penalty);
    const float* scores = call.scores + sentence.index * call.n_best;
    const float& worst = scores[call.n_best - 1];
    sentence.running.clear();
    for (Size rank = 0; rank < Size(ranked.size()); rank++) {
      const Candidate& each = ranked[rank];
      if (each.token != call.end) {
        if (Size(sentence.running.size()) < call.beam) sentence.running.push_back(each);
      } else if (float score = each.score / length;
                 rank < call.beam && worst < score && score <= sentence.ceiling) {
        record(sentence, each, score);
      }
    }
    float best_running = sentence.running.empty() ? -INFINITY : sentence.running[0].score / length;
    if (scores[0] >= best_running) sentence.ceiling = scores[0];
    if (worst < best_running && sentence.step < limit(sentence.index)) return false;
    for (const Candidate& each : sentence.running) {
      float score = each.score / length;
      if (worst == -INFINITY && (scores[0] == -INFINITY || score <= scores[0]))
        record(sentence, each, score);
    }
    return true;
  }

  // Put a hypothesis in its place in the sentence's list, whose last one makes way.
  void record(const Sentence& sentence, const Candidate& last, float score) {
    Size most = limit(sentence.index), place = call.n_best - 1;
    float* scores = call.scores + sentence.index * call.n_best;
    int32_t* lengths = call.lengths + sentence.index * call.n_best;
    int32_t* targets = call.targets + call.target_starts[sentence.index] * call.n_best;
    for (; place && scores[place - 1] < score; place--) {
      scores[place] = scores[place - 1], lengths[place] = lengths[place - 1];
      std::copy_n(targets + (place - 1) * most, lengths[place], targets + place * most);
    }
    int32_t* tokens = targets + place * most;
    scores[place] = score, lengths[place] = sentence.step - (last.token == call.end);
    tokens[sentence.step - 1] = last.token;
    const Size start = call.prompt_length;
    for (Entry* entry = last.parent; entry->position >= start; entry = entry->previous) {
      tokens[entry->position - start] = entry->token;
    }
  }
};

}  // namespace search

// Return how many sentences were searched, which is all if each fits in a worker's cache.
// After an interrupt the results are incomplete, and Python has an exception to raise.
EXPORT Size beam_search(const SearchCall* call, const Interpreter* python) {
  Interrupts interrupts(*python);
  std::atomic<Size> next = 0;
  std::atomic<int> working = 0;
  share(call->workers, call->workers, [&](Size start, Size stop, Size) {
    if (start < stop) {
      working++;
      search::Worker(*call, next, call->scratch + start * call->scratch_bytes, interrupts).run();
      working--;
    }
    interrupts.watch_while(working);
  });
  interrupts.finish();
  return next;
}
