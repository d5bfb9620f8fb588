//! The programs, fed through `BPF_PROG_TEST_RUN`, which sends nothing; and the latch, on
//! interfaces in throwaway namespaces.

mod agreement;
mod aliases;
mod direct;
mod frames;
mod hostile;
mod latch;
mod limits;
mod neighbours;
mod refusals;
mod rig;
mod stacks;
