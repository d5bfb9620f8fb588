//! A pin is an address that the resolver gave a sandbox, with the name that it was given for.
//!
//! Pins do not expire, since clients use addresses long after their TTL. The oldest are evicted.

use std::collections::{HashMap, VecDeque};
use std::net::IpAddr;

use outgate_policy::Hostname;

use super::neighbours::is_stand_in;

#[derive(Default)]
pub(super) struct Pins {
    /// Each address's names with their serial numbers, the oldest first.
    names: HashMap<IpAddr, Vec<(u64, Hostname)>>,
    /// Every serial number that may still be in use, in order.
    order: VecDeque<(u64, IpAddr)>,
}

impl Pins {
    /// Adds a pin and returns its serial number. Returns `None` if it exists and is still recent.
    pub(super) fn insert(&mut self, name: &Hostname, address: IpAddr) -> Option<u64> {
        let next = self.order.back().map_or(1, |(serial, _)| serial + 1);
        let recent = if is_stand_in(address) { RECENT_STAND_INS } else { MAX_PINS / 2 };
        let is_fresh =
            |(serial, pinned): &(u64, Hostname)| pinned == name && next - serial < recent;
        if self.names.get(&address).is_some_and(|it| it.iter().any(is_fresh)) {
            return None;
        }
        self.restore(next, name, address);
        Some(next)
    }

    /// Adds a pin whose serial number is above all others.
    pub(super) fn restore(&mut self, serial: u64, name: &Hostname, address: IpAddr) {
        while let Some((old, address)) =
            self.order.pop_front_if(|(old, _)| serial - *old >= MAX_PINS)
        {
            let names = self.names.entry(address).or_default();
            names.retain(|(serial, _)| *serial != old);
            if names.is_empty() {
                self.names.remove(&address);
            }
        }
        self.order.push_back((serial, address));
        let names = self.names.entry(address).or_insert_with(|| Vec::with_capacity(1));
        // A stand-in address means only its latest name.
        names.retain(|(_, pinned)| pinned != name && !is_stand_in(address));
        if names.len() == MAX_NAMES_EACH {
            names.remove(0);
        }
        names.push((serial, name.clone()));
    }

    pub(super) fn contains(&self, name: &Hostname, address: IpAddr) -> bool {
        self.names.get(&address).is_some_and(|names| names.iter().any(|(_, it)| it == name))
    }

    /// The latest name of `address`, with its serial number.
    pub(super) fn latest(&self, address: IpAddr) -> Option<&(u64, Hostname)> {
        self.names.get(&address)?.last()
    }

    /// Returns the names of `address`, the latest first.
    pub(super) fn names_for(&self, address: IpAddr) -> Vec<Hostname> {
        self.names.get(&address).into_iter().flatten().rev().map(|(_, name)| name.clone()).collect()
    }
}

pub(super) const MAX_PINS: u64 = 4096;
/// Stand-in addresses are used again in the order of their pins, so a lookup renews one sooner.
const RECENT_STAND_INS: u64 = 32;
/// A connection may have to judge each name of its address.
const MAX_NAMES_EACH: usize = 32;

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    fn name(text: &str) -> Hostname {
        text.parse().unwrap()
    }

    fn address(number: u32) -> IpAddr {
        Ipv4Addr::from(0x0a00_0000 + number).into()
    }

    #[test]
    fn rotation_evicts_the_oldest_but_not_a_name_still_looked_up() {
        let mut pins = Pins::default();
        for number in 1..100_000 {
            pins.insert(&name("rotating.test"), address(number));
            if number % 1000 == 1 {
                pins.insert(&name("steady.test"), address(0));
            }
            assert_eq!(pins.names_for(address(0)).len(), 1);
        }
        assert!(pins.names.len() <= 4096 && pins.order.len() <= 4096);
        assert_eq!(pins.names_for(address(1)), []);
        assert_eq!(pins.names_for(address(96_000)), [name("rotating.test")]);
    }

    #[test]
    fn a_stand_in_address_that_is_used_again_means_its_latest_name() {
        let (mut pins, stand_in) = (Pins::default(), Ipv4Addr::new(192, 88, 99, 64).into());
        for neighbour in ["db", "cache", "db"] {
            pins.insert(&name(neighbour), stand_in);
            assert_eq!(pins.names_for(stand_in)[0], name(neighbour));
        }
    }

    #[test]
    fn one_address_keeps_its_latest_names() {
        let mut pins = Pins::default();
        for number in 0..100 {
            pins.insert(&name(&format!("n{number}.test")), address(0));
        }
        let names = pins.names_for(address(0));
        assert_eq!((names.len(), &names[0]), (MAX_NAMES_EACH, &name("n99.test")));
    }
}
