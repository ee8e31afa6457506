// The OpenMP functions in use. They are declared here because Clang has omp.h only where libomp is installed.
#pragma once

extern "C" {
int omp_get_max_threads() noexcept;
int omp_get_num_threads() noexcept;
int omp_get_thread_num() noexcept;
}
