//! The fuzzer. `main` is libFuzzer's, and calls the two functions of `src/engine.rs`.
#![no_main]

use outgate_fuzz as _;
