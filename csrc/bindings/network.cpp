#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <netinet/in.h>

#include "bindings/python.h"

namespace instep {
namespace {

// The name and address of each interface that is up, which Python's library cannot list.
std::vector<std::pair<std::string, std::string>> list_interfaces() {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) return {};
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, freeifaddrs);
  std::vector<std::pair<std::string, std::string>> found;
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    char address[NI_MAXHOST];
    if (entry->ifa_addr != nullptr && (entry->ifa_flags & IFF_UP) != 0 &&
        getnameinfo(entry->ifa_addr, sizeof(sockaddr_in6), address, sizeof address, nullptr, 0,
                    NI_NUMERICHOST) == 0) {
      found.emplace_back(entry->ifa_name, address);
    }
  }
  return found;
}

}  // namespace

void bind_network(py::module_& module) {
  module.def("list_interfaces", list_interfaces);
}

}  // namespace instep
