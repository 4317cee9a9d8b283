// The other unit, which has all that includes Python's headers.
#include "binding/module.cpp"
#include "binding/arguments.cpp"
#include "binding/context.cpp"
#include "binding/core.cpp"
#include "binding/debug.cpp"
#include "binding/dispatch.cpp"
#include "binding/plans.cpp"
#include "binding/routing.cpp"
