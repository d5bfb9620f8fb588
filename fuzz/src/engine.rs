//! What libFuzzer calls. `FUZZ_TARGET` names the target; without it, the targets are listed.
//!
//! The fuzzer's working folder is the only one of the machine that a target can write to.
#![allow(unsafe_code, reason = "libFuzzer's interface is C's")]

use std::sync::OnceLock;
use std::{env, fs, panic, process, slice};

use crate::{TARGETS, Target};

static CHOSEN: OnceLock<&Target> = OnceLock::new();

#[unsafe(no_mangle)]
extern "C" fn LLVMFuzzerInitialize() -> i32 {
    let Ok(name) = env::var("FUZZ_TARGET") else {
        TARGETS.iter().for_each(|target| println!("{} {}", target.name, target.max_bytes));
        process::exit(0);
    };
    let target = CHOSEN.get_or_init(|| Target::named(&name));
    fs::create_dir_all("corpus").expect("the working folder is writable");
    for (number, input) in (target.seeds)().into_iter().chain(target.findings()).enumerate() {
        fs::write(format!("corpus/seed-{number}"), input).expect("the corpus is writable");
    }
    target.isolate(true);

    // libFuzzer saves the input when it sees the signal.
    let print = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        print(panic);
        process::abort();
    }));
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn LLVMFuzzerTestOneInput(data: *const u8, size: usize) -> i32 {
    // SAFETY: libFuzzer lends `size` bytes for this call, and no null pointer even for none.
    let input = unsafe { slice::from_raw_parts(data, size) };
    (CHOSEN.get().expect("libFuzzer initialises first").check)(input);
    0
}
