#include "transport/shm/segment.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include "base/errors.h"

namespace instep {
namespace {

TEST(Segment, IsSharedAndOutlivesItsCreatorsHandle) {
  auto created = Segment::create(4096);
  const std::string handle = created->handle();
  const auto attached = Segment::attach(handle, 4096);
  created->data()[4095] = std::byte{7};
  created.reset();
  EXPECT_EQ(attached->data()[4095], std::byte{7});
  EXPECT_THROW(Segment::attach(handle, 4096), Error);
}

TEST(Segment, AHandleFromAnotherHostOpensNothing) {
  const auto mine = Segment::create(4096);
  const std::string path = mine->handle().substr(0, mine->handle().find(' '));
  EXPECT_THROW(Segment::attach(path + " instep-another", 4096), Error);
  for (const char* label : {"", " ", " instep-"}) {
    EXPECT_THROW(Segment::attach(path + label, 4096), Error);
  }
}

TEST(Segment, IsNeverShorterThanItsMapping) {
  const auto mine = Segment::create(4096);
  EXPECT_THROW(Segment::attach(mine->handle(), 8192), Error);
  const std::string path = mine->handle().substr(0, mine->handle().find(' '));
  EXPECT_NE(truncate(path.c_str(), 0), 0);
}

}  // namespace
}  // namespace instep
