! Diffusion on a ring that is divided among the images. It uses puts, gets, an atomic and a
! collective, and its integers make the result exact.
program diffusion
  use iso_fortran_env, only: atomic_int_kind, int64
  implicit none
  integer, parameter :: cells = 20000, steps = 100
  integer(int64), allocatable :: heat(:)[:], theirs(:)
  integer(atomic_int_kind) :: steps_done[*], all_steps
  integer(int64) :: checksum
  integer :: me, left, right, step, i

  me = this_image()
  left = modulo(me - 2, num_images()) + 1
  right = modulo(me, num_images()) + 1
  allocate (heat(0:cells + 1)[*], theirs(cells))
  heat(1:cells) = [(modulo(7919_int64*i*me, 1000003_int64), i=1, cells)]
  call atomic_define(steps_done, 0)
  sync all

  do step = 1, steps
    heat(cells + 1)[left] = heat(1)
    heat(0)[right] = heat(cells)
    sync all
    heat(1:cells) = (heat(0:cells - 1) + 2*heat(1:cells) + heat(2:cells + 1))/4
    call atomic_add(steps_done[1], 1)
    sync all
  end do

  theirs(:) = heat(1:cells)[right]
  checksum = modulo(sum(theirs*[(int(i + me, int64), i=1, cells)]), 1000003_int64)
  call co_sum(checksum)
  if (me == 1) then
    call atomic_ref(all_steps, steps_done)
    print '(a, 2(1x, i0))', 'result', checksum, all_steps
  end if
  sync all
end program diffusion
