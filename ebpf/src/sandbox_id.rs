//! A sandbox's id in the programs, and the alias addresses that follow from it.

use std::net::{Ipv4Addr, Ipv6Addr};

use serde::{Deserialize, Serialize};

/// One attachment, to the programs. Ids rise, so a late packet never meets a new owner.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct SandboxId(pub(crate) u32);

impl SandboxId {
    /// Never a sandbox's: an entry program with this id drops everything.
    pub(crate) const NOBODY: Self = Self(0);
    /// The aliases below this one hold the gateway's next hop.
    pub(crate) const FIRST: Self = Self(1);
    /// The aliases above this one hold the broadcast address.
    const LAST: Self = Self(0xff_fffe);

    /// The first of its 16 IPv4 aliases. The IPv6 ones end in the same 32 bits.
    pub fn alias(self) -> Ipv4Addr {
        Ipv4Addr::from(0xf000_0000 | self.0 << 4)
    }

    pub(crate) fn alias_v6(self) -> Ipv6Addr {
        Ipv6Addr::from(0x100 << 112 | u128::from(self.alias().to_bits()))
    }

    pub(crate) fn next(self) -> Self {
        if self == Self::LAST { Self::FIRST } else { Self(self.0 + 1) }
    }
}
