#include "plan/arrivals.h"

namespace instep {

void Arrivals::begin_step(const Plan& plan) {
  if (habits_.size() != plan.bucket_of.size()) habits_.assign(plan.bucket_of.size(), {});
  for (Habit& habit : habits_) habit.count = 0;
  missing_.clear();
  for (const Bucket& bucket : plan.buckets) missing_.push_back(bucket.members.size());
  next_turn_ = 0;
}

void Arrivals::arrived(const Plan& plan, size_t param) {
  Habit& habit = habits_[param];
  habit.turn = next_turn_++;
  if (++habit.count == habit.expected) --missing_[plan.bucket_of[param]];
}

void Arrivals::end_step() {
  ++steps_;
  for (Habit& habit : habits_) {
    if (habit.count == 0) {
      ++habit.misses;
    } else {
      habit.expected = habit.count;
    }
  }
}

std::vector<Turn> Arrivals::take_turns() {
  std::vector<Turn> turns;
  turns.reserve(habits_.size());
  for (Habit& habit : habits_) {
    turns.push_back(habit.misses * 4 > steps_ ? kLate : habit.turn);
    habit.misses = 0;
  }
  steps_ = 0;
  return turns;
}

}  // namespace instep
