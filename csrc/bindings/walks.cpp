// Walks over Python objects that happen in every step, and would be too slow in Python.
#include <algorithm>
#include <cstring>

#include "base/digest.h"
#include "bindings/python.h"

namespace instep {
namespace {

PyObject* module_class;  // torch.nn.Module

// Hashes the names and identities of a module tree's parameters, and apart from them its buffers.
// The reducer holds the tensors it was given, so a new one cannot reuse an old one's address.
class Fingerprint {
 public:
  void visit(PyObject* module) {
    if (module == Py_None || std::ranges::count(path_, module) > 0) return;
    const auto attributes =
        py::reinterpret_steal<py::object>(PyObject_GenericGetDict(module, nullptr));
    if (!attributes) throw py::error_already_set();
    static PyObject* const parameters_key = PyUnicode_InternFromString("_parameters");
    static PyObject* const buffers_key = PyUnicode_InternFromString("_buffers");
    static PyObject* const modules_key = PyUnicode_InternFromString("_modules");

    for_items(attributes, parameters_key, [this](uint64_t name, PyObject* tensor) {
      params = mix(mix(params, name), reinterpret_cast<uintptr_t>(tensor));
    });
    for_items(attributes, buffers_key, [this](uint64_t name, PyObject* tensor) {
      buffers = mix(mix(buffers, name), reinterpret_cast<uintptr_t>(tensor));
    });
    path_.push_back(module);
    for_items(attributes, modules_key, [this](uint64_t name, PyObject* child) {
      params = mix(params, name);
      visit(child);
    });
    path_.pop_back();
  }

  uint64_t params = 0;
  uint64_t buffers = 0;

 private:
  template <typename Visit>
  static void for_items(const py::object& attributes, PyObject* key, Visit visit) {
    auto items = py::reinterpret_borrow<py::object>(PyDict_GetItem(attributes.ptr(), key));
    if (!items) return;
    // TorchScript modules keep theirs in wrappers.
    if (PyDict_Check(items.ptr()) == 0) items = py::dict(items.attr("items")());
    PyObject* name = nullptr;
    PyObject* value = nullptr;
    for (Py_ssize_t at = 0; PyDict_Next(items.ptr(), &at, &name, &value) != 0;) {
      visit(PyObject_Hash(name), value);
    }
  }

  std::vector<PyObject*> path_;
};

// Searches breadth first through whatever the garbage collector can see into.
class OutputSearch {
 public:
  std::vector<at::Tensor> run(PyObject* root) {
    offer(root, this);
    size_t level_end = queue_.size();
    for (size_t next = 0, depth = 0; next < queue_.size() && depth < kDeepest; ++next) {
      PyObject* object = queue_[next];
      Py_TYPE(object)->tp_traverse(object, offer, this);
      if (next + 1 == level_end) {
        level_end = queue_.size();
        ++depth;
      }
    }
    return std::move(found_);
  }

 private:
  static constexpr size_t kDeepest = 10;
  static constexpr size_t kMostContainers = 512;
  static constexpr size_t kMostObjects = 8192;

  // The search stops at these objects, since the whole program can be reached through them.
  static bool is_gateway(PyObject* object) {
    return PyType_Check(object) || PyModule_Check(object) || PyFunction_Check(object) ||
           PyCFunction_Check(object) || PyFrame_Check(object) ||
           PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(module_class));
  }

  static int offer(PyObject* object, void* search) {
    auto& self = *static_cast<OutputSearch*>(search);
    if (is_tensor(object)) {
      const at::Tensor& tensor = THPVariable_Unpack(object);
      if (tensor.requires_grad()) self.found_.push_back(tensor);
    } else if (PyObject_IS_GC(object) != 0 && !is_gateway(object) &&
               self.queue_.size() < kMostContainers &&
               std::ranges::count(self.queue_, object) == 0) {
      self.queue_.push_back(object);
    }
    return ++self.seen_ > kMostObjects ? 1 : 0;  // 1 stops the traversal
  }

  // Borrowed: no Python code runs during the search, so nothing can be freed.
  std::vector<PyObject*> queue_;
  std::vector<at::Tensor> found_;
  size_t seen_ = 0;
};

// Hashes what shows a write to the tensors in nested dicts, lists and tuples, without reading all
// of them. A write through `.data` leaves the version alone, so it also takes a few of the values.
class Stamp {
 public:
  void visit(PyObject* object, int depth) {
    if (is_tensor(object)) {
      add(THPVariable_Unpack(object));
    } else if (depth == kDeepest) {
      return;
    } else if (PyDict_Check(object)) {
      PyObject* item = nullptr;
      for (Py_ssize_t at = 0; PyDict_Next(object, &at, nullptr, &item) != 0;) {
        visit(item, depth + 1);
      }
    } else if (PyList_Check(object) || PyTuple_Check(object)) {
      for (Py_ssize_t at = 0; at < PySequence_Fast_GET_SIZE(object); ++at) {
        visit(PySequence_Fast_GET_ITEM(object, at), depth + 1);
      }
    }
  }

  uint64_t value = 0;

 private:
  static constexpr int kDeepest = 8;
  static constexpr size_t kSamples = 3;

  void add(const at::Tensor& tensor) {
    c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
    value = mix(value, reinterpret_cast<uintptr_t>(impl));
    if (impl->version_counter().enabled()) {
      value = mix(value, impl->version_counter().current_version());
    }
    value = mix(value, static_cast<uint64_t>(tensor.requires_grad()));
    if (!impl->has_storage() || impl->is_python_dispatch() || !impl->storage_initialized()) return;
    const auto* bytes = static_cast<const std::byte*>(impl->data());
    value = mix(value, reinterpret_cast<uintptr_t>(bytes));
    if (!tensor.is_cpu() || bytes == nullptr || !tensor.is_non_overlapping_and_dense()) return;
    const size_t size = tensor.nbytes();
    const size_t width = std::min(size, sizeof(uint64_t));
    for (size_t sample = 0; sample < kSamples; ++sample) {
      uint64_t word = 0;
      std::memcpy(&word, bytes + ((size - width) * sample / (kSamples - 1)), width);
      value = mix(value, word);
    }
  }
};

}  // namespace

std::vector<at::Tensor> find_outputs(py::handle object) {
  return OutputSearch().run(object.ptr());
}

void bind_walks(py::module_& module) {
  module_class = py::object(py::module_::import("torch.nn").attr("Module")).release().ptr();
  module.def("fingerprint", [](py::handle root) {
    Fingerprint fingerprint;
    fingerprint.visit(root.ptr());
    return std::pair(fingerprint.params, fingerprint.buffers);
  });
  module.def("stamp", [](py::handle root) {
    Stamp stamp;
    stamp.visit(root.ptr(), 0);
    return stamp.value;
  });
}

}  // namespace instep
