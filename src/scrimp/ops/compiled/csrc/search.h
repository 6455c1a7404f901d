// Beam search by the rules of search/_beam_search.py, which takes in sentences as others end.
//
// Each worker thread searches sentences of its own, so no thread waits for another. It takes as
// many as usually fit in its cache. If that fills up, the newest starts again later, to the same
// result.
#pragma once

#include <atomic>
#include <list>

#include "cache.h"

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
  Entry* source = nullptr;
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

// Its scratch memory holds the buffers, the cache and the candidates, as `scratch_bytes` counts.
class Worker {
 public:
  Worker(const SearchCall& call, std::atomic<Size>& next, char* scratch, Interrupts& interrupts)
      : call(call),
        next(next),
        interrupts(interrupts),
        width(call.beam + 1),
        forward(*call.model, call.capacity, reinterpret_cast<float*>(scratch), call.threads,
                interrupts),
        best(reinterpret_cast<Candidate*>(scratch + call.scratch_bytes) - call.rows * width),
        cache(*call.model, scratch + 4 * Forward::floats(*call.model, call.capacity),
              reinterpret_cast<char*>(best)) {}

  void run() {
    for (admit(); !sentences.empty() && !interrupts.have_come(); admit()) step();
  }

 private:
  const SearchCall& call;
  std::atomic<Size>& next;
  Interrupts& interrupts;
  const Size width;  // one candidate more than the beam, since one may be the end
  Forward forward;
  Candidate* const best;  // (rows, width)
  Cache cache;
  Size reserved = 0;          // the entries that the sentences are expected to need
  std::vector<Size> put_off;  // the sentences that had to make way
  bool is_crowded = false;    // whether one has, since the last that ended
  std::list<Sentence> sentences;
  std::vector<Row> rows;
  std::vector<Tally> tallies;
  std::vector<Candidate> ranked;

  Size source_length(Size index) const {
    return call.source_starts[index + 1] - call.source_starts[index];
  }
  Size limit(Size index) const { return call.target_starts[index + 1] - call.target_starts[index]; }

  Size most_entries(Size index) const {
    return source_length(index) + call.prompt_length + (limit(index) - 1) * call.beam;
  }

  // A translation is about half as long as its limit, and its beam forks only near the end.
  Size usual_entries(Size index) const {
    return std::min(most_entries(index), source_length(index) + limit(index) / 2 + 4 * call.beam);
  }

  bool has_room_for(Size index) const {
    if (most_entries(index) > cache.capacity()) return false;
    if (sentences.empty()) return true;
    const Size usual = usual_entries(index);
    return !is_crowded && reserved + usual <= cache.capacity() && usual <= cache.available();
  }

  // Claim the next sentence, and return its index, or -1 if there is none that fits now.
  Size claim() {
    if (!put_off.empty()) {
      const Size index = put_off.back();
      if (!has_room_for(index)) return -1;
      put_off.pop_back();
      return index;
    }
    for (Size index = next; index < call.sentences && has_room_for(index);) {
      if (next.compare_exchange_strong(index, index + 1)) return index;
    }
    return -1;
  }

  // Take and encode the next sentences.
  void admit() {
    const Size room = call.rows / call.beam;
    Size held = sentences.size();
    // The encoder is faster on several.
    if (held && (8 * (room - held) < room || 8 * (cache.capacity() - reserved) < reserved)) return;
    rows.clear();
    for (Size index; held < room && (index = claim()) >= 0; held++) {
      const Size length = source_length(index);
      if (Size(rows.size()) + length > call.capacity) encode();
      Sentence& sentence = sentences.emplace_back(Sentence{index, usual_entries(index)});
      sentence.running = {{0, call.prompt[0], nullptr}};
      reserved += sentence.reserved;
      const int32_t* tokens = call.sources + call.source_starts[index];
      for (Size i = 0; i < length; i++) {
        sentence.source = cache.append(sentence.source, tokens[i]);
        rows.push_back({sentence.source});
      }
      for (auto row = rows.end() - length; row < rows.end(); row++) row->source = sentence.source;
    }
    if (!rows.empty()) encode();
  }

  void let_go(const Sentence& sentence) {
    for (const Candidate& each : sentence.running) cache.release(each.parent);
    cache.release(sentence.source);
    reserved -= sentence.reserved;
  }

  // Put off the newest sentences until the others can take a step. The oldest always can.
  void make_room() {
    Size needed = 0;
    for (const Sentence& sentence : sentences) needed += sentence.running.size();
    for (; needed > cache.available(); sentences.pop_back()) {
      const Sentence& newest = sentences.back();
      needed -= newest.running.size();
      let_go(newest);
      if (call.scores)
        std::fill_n(call.scores + newest.index * call.n_best, call.n_best, -INFINITY);
      put_off.push_back(newest.index);
      is_crowded = true;
    }
  }

  void encode() {
    forward.encode(rows.data(), rows.size());
    rows.clear();
  }

  void step() {
    make_room();
    rows.clear(), tallies.clear();
    for (Sentence& sentence : sentences) {
      Tally tally{.may_end = sentence.step > 0 || call.may_be_empty};
      if (!call.scores)
        tally.target = call.targets[call.target_starts[sentence.index] + sentence.step];
      for (const Candidate& each : sentence.running) {
        rows.push_back({cache.append(each.parent, each.token), sentence.source});
        tallies.push_back(tally);
      }
    }
    forward.decode(rows.data(), rows.size(), [this](auto... logits) { take(logits...); });
    if (interrupts.have_come()) return;  // the logits may be incomplete
    Size row = 0;
    sentences.remove_if([&](Sentence& sentence) {
      Size first_row = row;
      row += sentence.running.size();
      const bool has_ended = advance(sentence, first_row);
      for (const Candidate& each : sentence.running) cache.hold(each.parent);
      for (Size own = first_row; own < row; own++) cache.release(rows[own].own);
      if (has_ended) let_go(sentence), is_crowded = false;
      return has_ended;
    });
  }

  // Find what the sentence goes on with, and return whether it is finished.
  bool advance(Sentence& sentence, Size row) {
    if (sentence.prompted < call.prompt_length) {
      sentence.running = {{0, call.prompt[sentence.prompted++], rows[row].own}};
      return false;
    }
    sentence.step++;
    return call.scores ? choose(sentence, row) : follow(sentence, row);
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
