#include "monitor/peer_monitor.h"

#include <pthread.h>

#include <condition_variable>
#include <limits>
#include <map>
#include <mutex>
#include <utility>

#include "base/serialize.h"
#include "monitor/diagnose.h"
#include "monitor/process.h"

namespace instep {
namespace {

constexpr WrapperId kEveryWrapper = std::numeric_limits<WrapperId>::max();
constexpr Seconds kDeliveryLimit = 0.5;

struct Letter {
  enum Kind : uint8_t { kQuestion, kAnswer, kFarewell, kVerdict, kKnock, kReceipt };

  Kind kind = kKnock;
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

}  // namespace

class Watcher::Office {
 public:
  Office(int rank, std::vector<Member> members, std::unique_ptr<Courier> courier,
         std::shared_ptr<Interpreter> interpreter)
      : rank_(rank),
        members_(std::move(members)),
        courier_(std::move(courier)),
        interpreter_(std::move(interpreter)),
        peers_(members_.size()) {}

  int size() const { return static_cast<int>(members_.size()); }
  Interpreter& interpreter() const { return *interpreter_; }

  void serve() {
    while (const auto bytes = courier_->receive()) read(decode<Letter>(*bytes));
  }

  void patrol() {
    std::map<WrapperId, uint64_t> steps_seen;
    std::unique_lock lock(mutex_);
    while (!heard_.wait_for(lock, std::chrono::seconds(1), [this] { return closed_; })) {
      for (const auto& [wrapper, station] : std::map(stations_)) {
        const bool is_idle = std::exchange(steps_seen[wrapper], station->steps) == station->steps;
        if (!is_idle || !station->is_patrolled || station->place == Place::kExchange ||
            verdicts_.contains(wrapper)) {
          continue;
        }
        // Only a send reveals a closed connection, and one neighbour each covers everybody.
        const int next = (rank_ + 1) % size();
        if (peers_[next].listens()) send(next, {Letter::kKnock, rank_, 0, 0, {}});
        lock.unlock();
        if (const auto found = judge_absence(evidence(wrapper, now(), now()));
            found && found->is_loss) {
          announce(wrapper, *found);
          station->log.error(found->cause, found->message, {{"ranks", found->ranks}});
        }
        lock.lock();
      }
    }
  }

  std::pair<WrapperId, std::shared_ptr<Station>> enrol(const Log& log) {
    const std::scoped_lock lock(mutex_);
    return *stations_.emplace(enrolled_++, std::make_shared<Station>(log)).first;
  }

  void leave(WrapperId wrapper, const std::string& how, bool crashed) {
    std::unique_lock lock(mutex_);
    if (closed_ || (wrapper != kEveryWrapper && !stations_.contains(wrapper))) return;
    send_to_all({Letter::kFarewell, rank_, wrapper, 0, encode(Farewell{how, crashed, report()})});
    stations_.erase(wrapper);
    closed_ = wrapper == kEveryWrapper;
    await_delivery(lock);
    if (closed_) courier_->close();
    heard_.notify_all();
  }

  void ask(WrapperId wrapper) {
    const std::scoped_lock lock(mutex_);
    send_to_all({Letter::kQuestion, rank_, wrapper, now(), {}});
  }

  Evidence evidence(WrapperId wrapper, Seconds since, Seconds heard_after) {
    std::unique_lock lock(mutex_);
    Evidence evidence{rank_, wrapper, report(), {}};
    for (int rank = 0; rank < size(); ++rank) {
      const Peer& peer = peers_[rank];
      Witness& witness = evidence.witnesses.emplace_back();
      witness.member = members_[rank];
      witness.is_gone = peer.is_gone;
      if (peer.latest.asked >= since) witness.latest = peer.latest.report;
      if (peer.previous.asked >= since) witness.previous = peer.previous.report;
      witness.is_silent = !witness.latest || peer.latest.heard < heard_after;
    }
    lock.unlock();
    for (Witness& witness : evidence.witnesses) {
      if (!witness.member.is_local) continue;
      const ProcessState state = look_at_process(witness.member.pid);
      witness.is_stopped = state.life == ProcessState::kStopped;
      witness.is_gone |= state.life == ProcessState::kEnded ||
                         (state.started != 0 && state.started != witness.member.started);
    }
    // Farewells are read last: a rank delivers its own before it ends.
    lock.lock();
    for (int rank = 0; rank < size(); ++rank) {
      for (const WrapperId key : {kEveryWrapper, wrapper}) {
        const auto found = peers_[rank].farewells.find(key);
        if (found != peers_[rank].farewells.end())
          evidence.witnesses[rank].farewell = found->second;
      }
    }
    return evidence;
  }

  void announce(WrapperId wrapper, const Verdict& verdict) {
    const std::scoped_lock lock(mutex_);
    if (verdicts_.emplace(wrapper, verdict).second) {
      send_to_all({Letter::kVerdict, rank_, wrapper, 0, encode(verdict)});
    }
  }

  std::optional<Verdict> verdict(WrapperId wrapper) {
    const std::scoped_lock lock(mutex_);
    const auto found = verdicts_.find(wrapper);
    if (found == verdicts_.end()) return std::nullopt;
    return found->second;
  }

 private:
  struct Peer {
    bool is_gone = false;
    Answer latest;
    Answer previous;
    std::map<WrapperId, std::shared_ptr<const Farewell>> farewells;

    bool listens() const { return !is_gone && !farewells.contains(kEveryWrapper); }
  };

  void read(const Letter& letter) {
    if (letter.kind == Letter::kQuestion) return answer(letter);
    if (letter.kind == Letter::kVerdict)
      return accept(letter.wrapper, decode<Verdict>(letter.body));
    const std::scoped_lock lock(mutex_);
    Peer& peer = peers_[letter.sender];
    if (letter.kind == Letter::kAnswer) {
      auto report = std::make_shared<const Report>(decode<Report>(letter.body));
      peer.previous = std::exchange(peer.latest, {std::move(report), letter.asked, now()});
    } else if (letter.kind == Letter::kFarewell) {
      peer.farewells.emplace(letter.wrapper,
                             std::make_shared<const Farewell>(decode<Farewell>(letter.body)));
    }
    if (letter.kind == Letter::kFarewell || letter.kind == Letter::kKnock) {
      send(letter.sender, {Letter::kReceipt, rank_, 0, 0, {}});
    }
    heard_.notify_all();
  }

  void accept(WrapperId wrapper, const Verdict& verdict) {
    std::unique_lock lock(mutex_);
    const auto found = stations_.find(wrapper);
    if (!verdicts_.emplace(wrapper, verdict).second || closed_ || found == stations_.end()) return;
    const std::shared_ptr<Station> station = found->second;
    lock.unlock();
    // A rank that is stuck elsewhere may never come to raise it, but should still be told.
    if (station->place != Place::kExchange) {
      station->log.error(verdict.cause, verdict.message, {{"ranks", verdict.ranks}});
    }
  }

  void answer(const Letter& question) {
    std::unique_lock lock(mutex_);
    if (closed_) return;
    const Standing standing = report().with(question.wrapper);
    Whereabouts whereabouts;
    // Ranks that wait together have nothing to show each other, and there may be thousands.
    if (standing.awaited != standing.rounds || standing.place != Place::kExchange) {
      lock.unlock();  // the interpreter may take long, or call back
      whereabouts = interpreter_->locate(standing.thread);
      lock.lock();
    }
    Report mine = report();
    if (whereabouts.group_destroyed) {
      const Farewell farewell{"destroyed its process group", false, mine};
      return send(question.sender,
                  {Letter::kFarewell, rank_, question.wrapper, 0, encode(farewell)});
    }
    mine.whereabouts = std::move(whereabouts);
    send(question.sender, {Letter::kAnswer, rank_, question.wrapper, question.asked, encode(mine)});
  }

  // The members from here on need `mutex_`.

  Report report() const {
    constexpr size_t kMostWrappers = 128;  // the newest; keeps a letter within its capacity
    Report report;
    for (auto it = stations_.rbegin(); it != stations_.rend(); ++it) {  // NOLINT(*-loop-convert)
      if (report.standings.size() == kMostWrappers) break;
      const Station& station = *it->second;
      report.standings.push_back({it->first, station.place, station.steps, station.rounds,
                                  station.awaited, station.thread, station.collectives});
    }
    return report;
  }

  void send(int rank, const Letter& letter) {
    const std::string bytes = encode(letter);
    // Gloo would end the receiving process. Senders cut their texts so that it does not come to
    // this.
    if (bytes.size() > Courier::kCapacity) return;
    if (!peers_[rank].is_gone && !courier_->send(rank, bytes)) peers_[rank].is_gone = true;
  }

  void send_to_all(const Letter& letter) {
    for (int rank = 0; rank < size(); ++rank) {
      if (rank != rank_ && peers_[rank].listens()) send(rank, letter);
    }
  }

  void await_delivery(std::unique_lock<std::mutex>& lock) {
    const auto is_due = [&](int rank) {
      return rank != rank_ && peers_[rank].listens() && !courier_->has_delivered(rank);
    };
    const auto all_delivered = [&] {
      for (int rank = 0; rank < size(); ++rank) {
        if (is_due(rank)) return false;
      }
      return true;
    };
    const Seconds deadline = now() + kDeliveryLimit;
    while (!heard_.wait_for(lock, std::chrono::milliseconds(20), all_delivered) &&
           now() < deadline) {
      // Only a send reveals that a connection has closed since.
      for (int rank = 0; rank < size(); ++rank) {
        if (is_due(rank)) send(rank, {Letter::kKnock, rank_, 0, 0, {}});
      }
    }
  }

  const int rank_;
  const std::vector<Member> members_;
  const std::unique_ptr<Courier> courier_;
  const std::shared_ptr<Interpreter> interpreter_;

  std::mutex mutex_;  // guards all below
  std::condition_variable heard_;
  std::vector<Peer> peers_;
  std::map<WrapperId, std::shared_ptr<Station>> stations_;
  std::map<WrapperId, Verdict> verdicts_;
  WrapperId enrolled_ = 0;
  bool closed_ = false;
};

Watcher::Watcher(int rank, std::vector<Member> members, std::unique_ptr<Courier> courier,
                 std::shared_ptr<Interpreter> interpreter)
    : office_(std::make_shared<Office>(rank, std::move(members), std::move(courier),
                                       std::move(interpreter))) {
  if (size() == 1) return;
  thread_ = std::thread([office = office_] {
    pthread_setname_np(pthread_self(), "instep-watch");
    office->serve();
  });
}

Watcher::~Watcher() {
  close("destroyed its process group", false);
}

void Watcher::close(const std::string& how, bool crashed) {
  office_->leave(kEveryWrapper, how, crashed);
  for (std::thread* thread : {&thread_, &patrol_}) {
    if (thread->get_id() == std::this_thread::get_id()) thread->detach();
    if (thread->joinable()) thread->join();
  }
}

void Watcher::patrol() {
  if (size() == 1) return;
  std::call_once(patrol_started_,
                 [this] { patrol_ = std::thread([office = office_] { office->patrol(); }); });
}

int Watcher::size() const {
  return office_->size();
}

Interpreter& Watcher::interpreter() const {
  return office_->interpreter();
}

std::pair<WrapperId, std::shared_ptr<Station>> Watcher::enrol(const Log& log) {
  return office_->enrol(log);
}

void Watcher::leave(WrapperId wrapper, const std::string& how) {
  office_->leave(wrapper, how, false);
}

void Watcher::ask(WrapperId wrapper) {
  office_->ask(wrapper);
}

Evidence Watcher::evidence(WrapperId wrapper, Seconds since, Seconds heard_after) {
  return office_->evidence(wrapper, since, heard_after);
}

void Watcher::announce(WrapperId wrapper, const Verdict& verdict) {
  office_->announce(wrapper, verdict);
}

std::optional<Verdict> Watcher::verdict(WrapperId wrapper) {
  return office_->verdict(wrapper);
}

}  // namespace instep
