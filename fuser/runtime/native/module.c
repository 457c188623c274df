#include <Python.h>
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "fuser.runtime._native"};
PyMODINIT_FUNC PyInit__native(void) { return PyModule_Create(&module); }
