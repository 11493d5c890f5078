#include "model/manifest.h"

#include <algorithm>
#include <functional>
#include <optional>
#include <set>
#include <unordered_map>
#include <unordered_set>

#include "base/digest.h"
#include "base/serialize.h"

namespace instep {
namespace {

constexpr size_t kMostFindings = 8;

using Entries = std::vector<TensorEntry>;
using Section = Entries Manifest::*;
using Row = std::vector<const TensorEntry*>;  // one tensor on every rank; null where it is absent

std::vector<int64_t> telling_strides(const TensorEntry& entry) {
  std::vector<int64_t> strides = entry.strides;
  const bool is_empty = std::ranges::count(entry.sizes, 0) > 0;
  for (size_t dim = 0; dim < strides.size(); ++dim) {
    if (is_empty || entry.sizes[dim] == 1) strides[dim] = 0;
  }
  return strides;
}

// Collects what differs, and keeps the text of the first few.
class Findings {
 public:
  explicit Findings(size_t size) : size_(size) {}

  // Adds a finding if `value_of(rank)` is not the same on all ranks that have one.
  bool check(const std::string& name, const std::string& headline,
             const std::function<std::string(size_t)>& value_of) {
    std::vector<std::string> values(size_);
    for (size_t rank = 0; rank < size_; ++rank) values[rank] = value_of(rank);
    const std::vector<RankGroup> groups = group_ranks(values);
    if (groups.size() < 2) return false;
    if (++count_ <= kMostFindings)
      text_ += cat("  ", headline, "\n", format_by_rank(groups, "    "));
    if (!name.empty() && (names_.empty() || names_.back() != name)) names_.push_back(name);
    for (const int64_t rank : minority_ranks(groups)) ranks_.insert(rank);
    return true;
  }

  size_t count() const { return count_; }

  Comparison summary(std::string Comparison::* slot, const std::string& opening,
                     const std::string& advice) const {
    Comparison result{"", "", names_, {ranks_.begin(), ranks_.end()}};
    const std::string rest =
        count_ > kMostFindings
            ? cat("  and ", count_of(count_ - kMostFindings, "more difference"), "\n")
            : "";
    result.*slot = cat(opening, "\n", text_, rest, advice);
    return result;
  }

 private:
  const size_t size_;
  size_t count_ = 0;
  std::string text_;
  std::vector<std::string> names_;
  std::set<int64_t> ranks_;
};

// Compares the parameters, or the buffers, of all ranks.
class SectionCheck {
 public:
  SectionCheck(const std::vector<Manifest>& manifests, Section section, Findings& errors,
               Findings& warnings)
      : manifests_(manifests),
        section_(section),
        noun_(section == &Manifest::params ? "parameter" : "buffer"),
        errors_(errors),
        warnings_(warnings) {}

  void run() {
    const bool counts_differ = errors_.check("", cat("the number of ", noun_, "s differs"),
                                             [&](size_t r) { return cat(entries(r).size()); });
    const auto by_name = rows_by_name();
    // Where a layer is missing or has moved, positions would pair unrelated tensors.
    if (by_name && (counts_differ || has_moved_names())) {
      if (!counts_differ) check_order();
      for (const auto& [name, row] : *by_name) check_row(name, row);
    } else {
      check_by_position();
    }
  }

 private:
  const Entries& entries(size_t rank) const { return manifests_[rank].*section_; }

  // Nothing, unless every tensor has a name of its own.
  std::optional<std::vector<std::pair<std::string, Row>>> rows_by_name() const {
    std::vector<std::pair<std::string, Row>> rows;
    std::unordered_map<std::string, size_t> position;
    for (size_t rank = 0; rank < manifests_.size(); ++rank) {
      for (const TensorEntry& entry : entries(rank)) {
        const auto [found, is_new] = position.try_emplace(entry.name, rows.size());
        if (is_new) rows.emplace_back(entry.name, Row(manifests_.size()));
        const TensorEntry*& cell = rows[found->second].second[rank];
        if (entry.name.empty() || cell != nullptr) return std::nullopt;
        cell = &entry;
      }
    }
    return rows;
  }

  bool has_moved_names() const {
    std::unordered_map<std::string, size_t> position;
    for (size_t rank = 0; rank < manifests_.size(); ++rank) {
      for (size_t i = 0; i < entries(rank).size(); ++i) {
        if (position.try_emplace(entries(rank)[i].name, i).first->second != i) return true;
      }
    }
    return false;
  }

  void check_order() {
    for (size_t i = 0; i < entries(0).size(); ++i) {
      const std::string headline =
          cat("the ", noun_, "s are in a different order, first at position ", i);
      if (errors_.check(entries(0)[i].name, headline,
                        [&](size_t r) { return entries(r)[i].name; })) {
        return;
      }
    }
  }

  void check_by_position() {
    for (size_t i = 0;; ++i) {
      Row row;
      std::string name;
      for (size_t rank = 0; rank < manifests_.size(); ++rank) {
        row.push_back(i < entries(rank).size() ? &entries(rank)[i] : nullptr);
        if (name.empty() && row.back() != nullptr) name = row.back()->name;
      }
      if (std::ranges::count(row, nullptr) == std::ssize(row)) return;
      if (name.empty()) name = cat(noun_, " ", i);
      check_row(name, row);
      warnings_.check(name, cat(noun_, " ", i, " is called"),
                      [&](size_t r) { return row[r] != nullptr ? row[r]->name : ""; });
    }
  }

  void check_row(const std::string& name, const Row& row) {
    errors_.check(name, cat(name, " is missing on some ranks"),
                  [&](size_t r) { return row[r] != nullptr ? "present" : "missing"; });
    const auto differs = [&](const char* what, const auto& value_of) {
      // People search for this phrase, so it is torch's.
      const char* same = section_ == &Manifest::params ? "param" : "buffer";
      return errors_.check(
          name, cat(name, " appears not to match ", what, " of the same ", same, " in process 0"),
          [&](size_t r) { return row[r] != nullptr ? std::string(value_of(*row[r])) : ""; });
    };
    // Strides follow from sizes and layout, so they are news only when those agree.
    if (!differs("sizes", [](const TensorEntry& e) { return list_of(e.sizes); }) &&
        !differs("layout", [](const TensorEntry& e) { return e.layout; }) && strides_differ(row)) {
      differs("strides", [](const TensorEntry& e) { return list_of(e.strides); });
    }
    differs("dtype", [](const TensorEntry& e) { return e.dtype; });
    differs("device type", [](const TensorEntry& e) { return e.device_type; });
    differs("requires_grad",
            [](const TensorEntry& e) { return e.requires_grad ? "True" : "False"; });
  }

  static bool strides_differ(const Row& row) {
    std::set<std::vector<int64_t>> seen;
    for (const TensorEntry* entry : row) {
      if (entry != nullptr) seen.insert(telling_strides(*entry));
    }
    return seen.size() > 1;
  }

  const std::vector<Manifest>& manifests_;
  const Section section_;
  const std::string noun_;
  Findings& errors_;
  Findings& warnings_;
};

void check_settings(const std::vector<Manifest>& manifests, Findings& errors) {
  std::unordered_set<std::string> seen;
  for (const Manifest& manifest : manifests) {
    for (const Setting& setting : manifest.settings) {
      if (!seen.insert(setting.name).second) continue;
      errors.check(setting.name, cat("the setting ", setting.name, " differs"), [&](size_t r) {
        const auto found = std::ranges::find(manifests[r].settings, setting.name, &Setting::name);
        return found == manifests[r].settings.end() ? "not set" : found->value;
      });
    }
  }
}

}  // namespace

uint64_t digest(const Manifest& manifest) {
  Manifest telling = manifest;
  for (const Section section : {&Manifest::params, &Manifest::buffers}) {
    for (TensorEntry& entry : telling.*section) entry.strides = telling_strides(entry);
  }
  return digest_of(encode(telling));
}

std::vector<bool> trainable_somewhere(const std::vector<Manifest>& manifests) {
  std::vector<bool> trainable;
  for (const Manifest& manifest : manifests) {
    trainable.resize(std::max(trainable.size(), manifest.params.size()));
    for (size_t i = 0; i < manifest.params.size(); ++i) {
      if (manifest.params[i].requires_grad) trainable[i] = true;
    }
  }
  return trainable;
}

void describe_only(Manifest& manifest, const std::vector<bool>& chosen) {
  for (size_t i = 0; i < manifest.params.size(); ++i) {
    TensorEntry& entry = manifest.params[i];
    if (!chosen[i]) entry = {.name = entry.name};
    entry.requires_grad = chosen[i];
  }
}

std::set<std::string> remove_resized_buffers(std::vector<Manifest>& manifests) {
  const Entries& first = manifests.front().buffers;
  std::set<std::string> names;
  for (const Manifest& manifest : manifests) {
    if (!std::ranges::equal(manifest.buffers, first, {}, &TensorEntry::name, &TensorEntry::name)) {
      return {};
    }
    for (size_t i = 0; i < first.size(); ++i) {
      if (manifest.buffers[i].sizes != first[i].sizes) names.insert(first[i].name);
    }
  }
  for (Manifest& manifest : manifests) {
    std::erase_if(manifest.buffers, [&](const TensorEntry& e) { return names.contains(e.name); });
  }
  return names;
}

Comparison compare(const std::vector<Manifest>& manifests) {
  Findings errors(manifests.size());
  Findings warnings(manifests.size());
  SectionCheck(manifests, &Manifest::params, errors, warnings).run();
  SectionCheck(manifests, &Manifest::buffers, errors, warnings).run();
  if (errors.count() > 0) {
    return errors.summary(
        &Comparison::error, "ranks do not hold the same model.",
        "Build the model from the same settings on every rank, and make later changes (adding,\n"
        "casting, replacing) on every rank too. A size taken from a rank's own data, such as the\n"
        "number of classes, is a common cause.");
  }
  check_settings(manifests, errors);
  if (errors.count() > 0) {
    return errors.summary(&Comparison::error, "ranks did not wrap the model in the same way.",
                          "Pass the same arguments, and register the same hooks, on every rank.");
  }
  if (warnings.count() == 0) return {};
  return warnings.summary(&Comparison::warning,
                          "ranks give different names to tensors that otherwise match.",
                          "They are paired by position. Check that this is what you mean.");
}

bool require_same(const std::vector<Manifest>& manifests, bool warns, const Log& log) {
  const auto [error, warning, names, ranks] = compare(manifests);
  const Fields fields{{"names", names}, {"ranks", ranks}};
  if (!error.empty()) log.raise<MismatchError>("mismatch", error, fields);
  if (!warns || warning.empty()) return false;
  log.warn("names", warning, fields);
  return true;
}

void verify(ControlChannel& control, const Manifest& mine, Waiter& waiter, const Log& log) {
  control.post(encode(digest(mine)));
  const auto digests = records_in<uint64_t>(control.collect(waiter));
  if (std::ranges::count(digests, digests.front()) == std::ssize(digests)) return;
  require_same(gather(control, mine, waiter), /*warns=*/true, log);
}

}  // namespace instep
