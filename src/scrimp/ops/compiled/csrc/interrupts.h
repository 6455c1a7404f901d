// Lets Python handle signals, such as Ctrl-C, during a call that takes long.
#pragma once

#include <atomic>
#include <chrono>
#include <thread>

// Functions of Python's stable ABI, as `_Interpreter` in ops/compiled/_interrupts.py has them.
// Taking them as pointers keeps the build free of Python's headers.
struct Interpreter {
  void* (*release_gil)();
  void (*take_gil)(void*);
  int (*check_signals)();  // null unless the caller is the main thread, which alone handles them
};

// The caller must hold the GIL, which is then released until `finish`.
class Interrupts {
 public:
  explicit Interrupts(const Interpreter& python) : python(python), state(python.release_gil()) {}

  // Return whether a handler has raised an exception. Any thread may ask.
  bool have_come() {
    if (!raised && is_watcher() && Clock::now() >= due) {
      python.take_gil(state);
      raised = python.check_signals() != 0;
      state = python.release_gil();
      due = Clock::now() + INTERVAL;
    }
    return raised;
  }

  // Keep the caller looking for signals while other threads are still at work.
  void watch_while(const std::atomic<int>& working) {
    while (is_watcher() && working && !have_come()) std::this_thread::sleep_for(NAP);
  }

  // This is not a destructor, because Python may end a daemon thread here by unwinding it.
  void finish() { python.take_gil(state); }

 private:
  using Clock = std::chrono::steady_clock;
  // Taking the GIL from a busy thread costs 5 ms, so more frequent looks would slow the search.
  static constexpr std::chrono::milliseconds INTERVAL{100};
  static constexpr std::chrono::microseconds NAP{50};

  const Interpreter& python;
  void* state;
  const std::thread::id caller = std::this_thread::get_id();
  Clock::time_point due = Clock::now() + INTERVAL;
  std::atomic<bool> raised = false;

  bool is_watcher() const { return python.check_signals && std::this_thread::get_id() == caller; }
};
