/* Ending a job that has reported all its figures. */
#pragma once
#include "common.h"

#include <mpi.h>

/* On Soft-RoCE, MPICH over UCX can hang in MPI_Finalize. The driver then asks for an abort. */
static void finish(int rank)
{
    if (getenv("BENCH_ABORT")) {
        /* The others wait inside MPI, where rank 0 may still need them. */
        if (rank != 0)
            MPI_Barrier(MPI_COMM_WORLD);
        /* For the launcher to pass the output on. */
        sleep(2);
        MPI_Abort(MPI_COMM_WORLD, 0);
    }
    MPI_Finalize();
}
