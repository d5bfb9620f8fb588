//! Random bytes and ids.

/// Bytes from the kernel's generator.
pub fn bytes<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("getrandom(2) cannot fail on the kernels that we run on");
    bytes
}

/// `N` random bytes, in hexadecimal.
pub fn id<const N: usize>() -> String {
    hex::encode(bytes::<N>())
}

/// A random number.
pub fn number() -> u64 {
    u64::from_ne_bytes(bytes())
}
