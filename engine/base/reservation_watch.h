// Lets the program return freed memory to the system before a reservation is used. Pages that
// malloc keeps are resident but not counted, and only the program knows its malloc.
#pragma once

#include <cstdint>

namespace onnxd {

// From now on, Reservation::Make calls `check` with the new reservation already counted. It returns
// how many more bytes may be reserved before it is called again. Its calls never overlap, and it
// must not reserve memory. Null ends the calls.
void WatchReservations(int64_t (*check)());

}  // namespace onnxd
