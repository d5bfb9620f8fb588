//! The programs, fed through `BPF_PROG_TEST_RUN`, which sends nothing; and the entry program, on
//! interfaces in throwaway namespaces.

mod agreement;
mod aliases;
mod direct;
mod entry;
mod frames;
mod hostile;
mod limits;
mod neighbours;
mod processes;
mod refusals;
mod rig;
mod stacks;
