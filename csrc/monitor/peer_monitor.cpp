#include "monitor/peer_monitor.h"

#include <pthread.h>

#include <algorithm>
#include <condition_variable>
#include <map>
#include <mutex>
#include <set>
#include <thread>
#include <utility>

#include "base/serialize.h"
#include "monitor/diagnose.h"
#include "monitor/process.h"

namespace instep {
namespace {

constexpr Seconds kDeliveryLimit = 0.5;
constexpr size_t kMostWrappers = 128;  // in one message, to keep it within its capacity

struct Message {
  enum Kind : uint8_t {
    kQuestion,
    kAnswer,
    kExitNotice,
    kPartialExitNotice,
    kDiagnosis,
    kPing,
    kAck,
    kExitAck
  };

  Kind kind = kPing;
  int sender = 0;
  WrapperId wrapper = 0;
  Seconds asked = 0;  // on the asker's clock; an answer repeats it
  std::string body;

  void fields(auto& io) { io(kind, sender, wrapper, asked, body); }
};

struct Answer {
  std::shared_ptr<const Report> report;
  Seconds asked = -1;
  Seconds heard = -1;
};

bool has_ended(const ProcessInfo& process, const ProcessState& state) {
  return state.life == ProcessState::kEnded ||
         (state.started != 0 && state.started != process.started);
}

// Its threads share it, because a garbage collection can make one of them the one that drops it.
class Monitor final : public PeerMonitor, public std::enable_shared_from_this<Monitor> {
 public:
  Monitor(int rank, std::vector<ProcessInfo> processes, std::vector<PeerLinks> links,
          std::shared_ptr<Interpreter> interpreter)
      : rank_(rank),
        processes_(std::move(processes)),
        links_(std::move(links)),
        interpreter_(std::move(interpreter)),
        peers_(processes_.size()) {
    for (const auto& [channel, ranks] : links_) {
      for (int place = 0; place < std::ssize(ranks); ++place) {
        if (ranks[place] == rank_) continue;
        peers_[ranks[place]] = {.channel = channel.get(), .place = place};
        linked_.push_back(ranks[place]);
      }
    }
  }

  int linked_ranks() const override { return static_cast<int>(linked_.size()); }
  Interpreter& interpreter() const override { return *interpreter_; }

  void start_serving() {
    for (const PeerLinks& links : links_) {
      if (links.ranks.size() == 1) continue;
      servers_.emplace_back([self = shared_from_this(), &links] { self->serve(*links.channel); });
    }
  }

  void poll_liveness() override {
    if (linked_.empty()) return;
    std::call_once(poller_started_, [this] {
      poller_ = std::thread([self = shared_from_this()] { self->look_for_lost_ranks(); });
    });
  }

  void close(const std::string& how, bool crashed) override {
    leave(kEveryWrapper, how, crashed);
    const auto end = [](std::thread& thread) {
      if (thread.get_id() == std::this_thread::get_id()) thread.detach();
      if (thread.joinable()) thread.join();
    };
    std::ranges::for_each(servers_, end);
    end(poller_);
  }

  void serve(PeerChannel& channel) {
    pthread_setname_np(pthread_self(), "instep-watch");
    try {
      while (const auto bytes = channel.receive()) read(decode<Message>(*bytes));
    } catch (const std::exception& error) {
      // Training can go on. To its peers, this rank is from now on one that does not answer.
      std::unique_lock lock(mutex_);
      if (wrappers_.empty()) return;
      const Log log = wrappers_.begin()->second->log;
      lock.unlock();
      log.warn("backend", cat("this rank can no longer hear its peers' status: ", error.what()));
    }
  }

  void look_for_lost_ranks() {
    std::map<WrapperId, uint64_t> moves_seen;
    std::unique_lock lock(mutex_);
    while (!heard_.wait_for(lock, std::chrono::seconds(1), [this] { return closed_; })) {
      for (const auto& [wrapper, progress] : std::map(wrappers_)) {
        const uint64_t moves = progress->steps + progress->watchdog_calls;
        const bool is_idle = std::exchange(moves_seen[wrapper], moves) == moves;
        if (!is_idle || !progress->polls_liveness || reported_.contains(wrapper)) continue;
        // Only a send reveals a closed connection, and one to the next rank covers everybody.
        for (const auto& [channel, ranks] : links_) {
          const size_t place = std::ranges::find(ranks, rank_) - ranks.begin();
          const int next = ranks[(place + 1) % ranks.size()];
          if (peers_[next].listens()) send(next, {Message::kPing, rank_, 0, 0, {}});
        }
        lock.unlock();
        auto found = diagnosis(wrapper);
        if (!found) found = diagnose_absence(group_status(wrapper, now(), now()));
        if (found && announce(wrapper, *found)) {
          progress->log.error(found->cause, found->message, {{"ranks", found->ranks}});
        }
        lock.lock();
      }
    }
  }

  std::pair<WrapperId, std::shared_ptr<LiveProgress>> register_wrapper(const Log& log) override {
    const std::scoped_lock lock(mutex_);
    return *wrappers_.emplace(registered_++, std::make_shared<LiveProgress>(log)).first;
  }

  void leave(WrapperId wrapper, const std::string& how, bool crashed) override {
    std::unique_lock lock(mutex_);
    if (closed_ || (wrapper != kEveryWrapper && !wrappers_.contains(wrapper))) return;
    // Nobody can ask after this, so the wrappers that do not fit get notices of their own.
    while (wrapper == kEveryWrapper && wrappers_.size() > kMostWrappers) {
      Report part = report_about(wrapper);
      const WrapperId first = part.by_wrapper.front().wrapper;
      for (const Progress& progress : part.by_wrapper) wrappers_.erase(progress.wrapper);
      send_to_all({Message::kPartialExitNotice, rank_, first, 0,
                   encode(ExitNotice{how, crashed, std::move(part)})});
      await_acknowledgements(first, lock);
    }
    send_to_all({Message::kExitNotice, rank_, wrapper, 0,
                 encode(ExitNotice{how, crashed, report_about(wrapper)})});
    wrappers_.erase(wrapper);
    closed_ |= wrapper == kEveryWrapper;
    await_acknowledgements(wrapper, lock);
    for (const PeerLinks& links : links_) {
      if (closed_) links.channel->close();
    }
    heard_.notify_all();
  }

  void ask(WrapperId wrapper) override {
    const std::scoped_lock lock(mutex_);
    send_to_all({Message::kQuestion, rank_, wrapper, now(), {}});
  }

  GroupStatus group_status(WrapperId wrapper, Seconds since, Seconds heard_after) override {
    std::unique_lock lock(mutex_);
    GroupStatus group_status{rank_, wrapper, report(), {}};
    group_status.peers.resize(peers_.size(), {.is_linked = false});
    for (const int rank : linked_) {
      const Peer& peer = peers_[rank];
      PeerStatus& status = group_status.peers[rank];
      status.is_linked = true;
      status.process = processes_[rank];
      status.is_gone = peer.is_gone;
      if (peer.latest.asked >= since) status.latest = peer.latest.report;
      if (peer.previous.asked >= since) status.previous = peer.previous.report;
      status.is_silent = !status.latest || peer.latest.heard < heard_after;
    }
    lock.unlock();
    for (PeerStatus& status : group_status.peers) {
      if (!status.process.is_local) continue;
      const ProcessState state = look_at_process(status.process.pid);
      status.is_stopped = state.life == ProcessState::kStopped;
      status.is_gone |= has_ended(status.process, state);
    }
    // Read exit notices last: a rank delivers its notice before its process ends.
    lock.lock();
    for (const int rank : linked_) {
      for (const WrapperId key : {kEveryWrapper, wrapper}) {
        const auto found = peers_[rank].exit_notices.find(key);
        if (found != peers_[rank].exit_notices.end())
          group_status.peers[rank].exit_notice = found->second;
      }
    }
    return group_status;
  }

  bool announce(WrapperId wrapper, const Diagnosis& diagnosis) override {
    const std::scoped_lock lock(mutex_);
    const bool is_news = reported_.insert(wrapper).second;
    if (!diagnoses_.emplace(wrapper, diagnosis).second) return is_news;
    // Cut to fit a message. The text counts the ranks that the list leaves out.
    Diagnosis sent = diagnosis;
    sent.ranks.resize(std::min(sent.ranks.size(), PeerChannel::kCapacity / 4 / sizeof(int64_t)));
    sent.message.resize(std::min(sent.message.size(), PeerChannel::kCapacity * 2 / 3));
    send_to_all({Message::kDiagnosis, rank_, wrapper, 0, encode(sent)});
    return is_news;
  }

  std::optional<Diagnosis> diagnosis(WrapperId wrapper) override {
    const std::scoped_lock lock(mutex_);
    const auto found = diagnoses_.find(wrapper);
    if (found == diagnoses_.end()) return std::nullopt;
    return found->second;
  }

  bool has_own_explanation() override {
    const std::scoped_lock lock(mutex_);
    return std::ranges::any_of(wrappers_, [this](const auto& entry) {
      return entry.second->activity == Activity::kExchange || diagnoses_.contains(entry.first);
    });
  }

  uint64_t training_thread() override {
    const std::scoped_lock lock(mutex_);
    return thread_of(kEveryWrapper);
  }

 private:
  struct Peer {
    PeerChannel* channel = nullptr;  // if it is linked
    int place = 0;                   // its rank in the channel
    bool is_gone = false;
    Answer latest;
    Answer previous;
    std::set<WrapperId> acknowledged;  // this rank's exit notices
    std::map<WrapperId, std::shared_ptr<const ExitNotice>> exit_notices;

    bool listens() const {
      return channel != nullptr && !is_gone && !exit_notices.contains(kEveryWrapper);
    }
  };

  void read(const Message& message) {
    if (message.kind == Message::kQuestion) return answer(message);
    if (message.kind == Message::kDiagnosis)
      return accept(message.wrapper, decode<Diagnosis>(message.body));
    const std::scoped_lock lock(mutex_);
    Peer& peer = peers_[message.sender];
    if (message.kind == Message::kAnswer) {
      auto report = std::make_shared<const Report>(decode<Report>(message.body));
      peer.previous = std::exchange(peer.latest, {std::move(report), message.asked, now()});
    } else if (message.kind == Message::kExitNotice ||
               message.kind == Message::kPartialExitNotice) {
      const auto notice = std::make_shared<const ExitNotice>(decode<ExitNotice>(message.body));
      peer.exit_notices.emplace(message.wrapper, notice);
      if (message.kind == Message::kPartialExitNotice) {
        for (const Progress& progress : notice->report.by_wrapper) {
          peer.exit_notices.emplace(progress.wrapper, notice);
        }
      }
      send(message.sender, {Message::kExitAck, rank_, message.wrapper, 0, {}});
    } else if (message.kind == Message::kExitAck) {
      peer.acknowledged.insert(message.wrapper);
    } else if (message.kind == Message::kPing) {
      send(message.sender, {Message::kAck, rank_, 0, 0, {}});  // lets the sender free its buffer
    }
    heard_.notify_all();
  }

  void accept(WrapperId wrapper, const Diagnosis& diagnosis) {
    std::unique_lock lock(mutex_);
    const auto found = wrappers_.find(wrapper);
    if (!diagnoses_.emplace(wrapper, diagnosis).second || closed_) return;
    if (linked_.size() + 1 < peers_.size()) {
      send_to_all({Message::kDiagnosis, rank_, wrapper, 0, encode(diagnosis)});
    }
    // A rank that is stuck outside instep may never raise the diagnosis, so log it now.
    if (found == wrappers_.end() || found->second->activity == Activity::kExchange) return;
    const std::shared_ptr<LiveProgress> progress = found->second;
    reported_.insert(wrapper);
    lock.unlock();
    progress->log.error(diagnosis.cause, diagnosis.message, {{"ranks", diagnosis.ranks}});
  }

  void answer(const Message& question) {
    std::unique_lock lock(mutex_);
    if (closed_) return;
    const Progress progress = report().with(question.wrapper);
    StackInfo stack_info;
    // Skip the stack of a rank that is waiting in this same exchange: there may be thousands.
    if (progress.awaited != progress.rounds || progress.activity != Activity::kExchange) {
      const uint64_t thread = thread_of(question.wrapper);
      lock.unlock();  // the interpreter may take long, or call back
      stack_info = interpreter_->sample_stack(thread);
      lock.lock();
    }
    Report mine = report_about(question.wrapper);
    if (stack_info.group_destroyed) {
      const ExitNotice exit_notice{"destroyed its process group", false, mine};
      return send(question.sender,
                  {Message::kExitNotice, rank_, question.wrapper, 0, encode(exit_notice)});
    }
    mine.stack_info = std::move(stack_info);
    send(question.sender,
         {Message::kAnswer, rank_, question.wrapper, question.asked, encode(mine)});
  }

  // The members from here on need `mutex_`.

  uint64_t thread_of(WrapperId wrapper) const {
    if (wrappers_.empty()) return 0;
    const auto found = wrappers_.find(wrapper);
    return (found == wrappers_.end() ? wrappers_.begin() : found)->second->thread;
  }

  Report report() const {
    Report report;
    for (const auto& [wrapper, live] : wrappers_) {
      const LiveProgress& progress = *live;
      // A braced list is read in order, so no bucket is missed that came before a collective.
      report.by_wrapper.push_back({wrapper, progress.activity, progress.holder, progress.steps,
                                   progress.rounds, progress.awaited, progress.thread,
                                   progress.collectives, progress.buckets()});
    }
    return report;
  }

  // As much as fits a message. `wrapper` is in it, and so are those that this rank waits in.
  Report report_about(WrapperId wrapper) const {
    Report cut = report();
    if (cut.by_wrapper.size() <= kMostWrappers) return cut;
    std::ranges::partition(cut.by_wrapper, [wrapper](const Progress& progress) {
      return progress.wrapper == wrapper || progress.activity == Activity::kExchange;
    });
    cut.by_wrapper.resize(kMostWrappers);
    return cut;
  }

  void send(int rank, const Message& message) {
    const std::string bytes = encode(message);
    // Gloo aborts a process that receives more than its buffer holds. Senders cut their texts to
    // fit.
    if (bytes.size() > PeerChannel::kCapacity) return;
    Peer& peer = peers_[rank];
    peer.is_gone = peer.is_gone || !peer.channel->send(peer.place, bytes);
  }

  void send_to_all(const Message& message) {
    for (const int rank : linked_) {
      if (peers_[rank].listens()) send(rank, message);
    }
  }

  void await_acknowledgements(WrapperId wrapper, std::unique_lock<std::mutex>& lock) {
    const auto is_due = [&](int rank) {
      const ProcessInfo& process = processes_[rank];
      return peers_[rank].listens() && !peers_[rank].acknowledged.contains(wrapper) &&
             !(process.is_local && has_ended(process, look_at_process(process.pid)));
    };
    const auto all_delivered = [&] { return std::ranges::none_of(linked_, is_due); };
    const Seconds deadline = now() + kDeliveryLimit;
    while (!heard_.wait_for(lock, std::chrono::milliseconds(20), all_delivered) &&
           now() < deadline) {
      // Only a send reveals that a connection has closed since.
      for (const int rank : linked_) {
        if (is_due(rank)) send(rank, {Message::kPing, rank_, 0, 0, {}});
      }
    }
  }

  const int rank_;
  const std::vector<ProcessInfo> processes_;
  const std::vector<PeerLinks> links_;
  const std::shared_ptr<Interpreter> interpreter_;
  std::vector<int> linked_;  // the other ranks in `links_`

  std::vector<std::thread> servers_;
  std::once_flag poller_started_;
  std::thread poller_;

  std::mutex mutex_;  // guards all below
  std::condition_variable heard_;
  std::vector<Peer> peers_;
  std::map<WrapperId, std::shared_ptr<LiveProgress>> wrappers_;
  std::map<WrapperId, Diagnosis> diagnoses_;
  std::set<WrapperId> reported_;  // whose diagnosis this rank has raised or logged
  WrapperId registered_ = 0;
  bool closed_ = false;
};

}  // namespace

std::shared_ptr<PeerMonitor> PeerMonitor::start(int rank, std::vector<ProcessInfo> processes,
                                                std::vector<PeerLinks> links,
                                                std::shared_ptr<Interpreter> interpreter) {
  auto monitor = std::make_shared<Monitor>(rank, std::move(processes), std::move(links),
                                           std::move(interpreter));
  monitor->start_serving();
  return {monitor.get(),
          [monitor](auto*) { monitor->close("destroyed its process group", false); }};
}

}  // namespace instep
