//! The interface and the routes that a container gets from a network.

use std::net::IpAddr;

use ipnet::IpNet;
use outgate_ebpf::VethPair;
use serde_json::{Value, json};

use super::dns::Dns;

/// The answer to a join. `internal` are the subnets of the container's internal networks.
pub(super) fn joined(pair: &VethPair, gateways: &[IpAddr], dns: Dns, internal: &[IpNet]) -> Value {
    let mut reply = json!({
        "InterfaceName": { "SrcName": pair.inner, "DstPrefix": "eth" },
        "DisableGatewayService": true,
    });
    let mut routes = Vec::new();
    for &gateway in gateways {
        match dns {
            Dns::Forwarded if gateway.is_ipv4() => reply["Gateway"] = json!(gateway),
            Dns::Forwarded => reply["GatewayIPv6"] = json!(gateway),
            Dns::Direct => {
                let everything = IpNet::new_assert(gateway, 0).trunc();
                let route = |range| json!({ "Destination": range, "NextHop": gateway });
                routes.extend(halves_without(everything, internal).into_iter().map(route));
            }
        }
    }
    reply["StaticRoutes"] = routes.into();
    reply
}

/// The two halves of `range`, split further to leave out `holes`. Docker refuses to add an interface
/// whose subnet overlaps a route other than the default one.
fn halves_without(range: IpNet, holes: &[IpNet]) -> Vec<IpNet> {
    let halves = range.subnets(range.prefix_len() + 1).into_iter().flatten();
    let rest = |half: IpNet| match holes.iter().any(|hole| half.contains(hole)) {
        true => halves_without(half, holes),
        false => vec![half],
    };
    halves.filter(|half| !holes.iter().any(|hole| hole.contains(half))).flat_map(rest).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_routes_cover_all_but_the_internal_subnets() {
        let routes = |range: &str, holes: &[&str]| {
            let holes = Vec::from_iter(holes.iter().map(|it| it.parse().unwrap()));
            json!(halves_without(range.parse().unwrap(), &holes))
        };
        assert_eq!(routes("::/0", &["10.0.0.0/8"]), json!(["::/1", "8000::/1"]));
        let expected = json!(["0.0.0.0/1", "128.0.0.0/3", "176.0.0.0/4", "192.0.0.0/2"]);
        assert_eq!(routes("0.0.0.0/0", &["160.0.0.0/4"]), expected);
    }
}
