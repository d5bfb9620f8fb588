//! What the coding agent guide supposes: a private repository, a clone of it, and a package mirror.

use std::fs;

use outgate_lab::Origin;

use super::stage::HOME;
use crate::support::mirror::Mirror;
use crate::support::*;
use crate::tools::prepare;

/// The user `x-access-token` with the password `your-token`.
pub(super) const LOGIN: &str = "Basic eC1hY2Nlc3MtdG9rZW46eW91ci10b2tlbg==";

pub(super) struct Project<'a> {
    pub(super) forge: Origin,
    pub(super) mirror: Mirror<'a>,
}

impl<'a> Project<'a> {
    /// Call it on the manual's machine only, since it replaces the sources in `/etc/apt`.
    pub(super) fn publish(lab: &'a Lab) -> Result<Self> {
        let mirror = Mirror::start(lab, "mirror.example.com")?;
        mirror.publish_deb("greeter")?;
        mirror.publish_debs_in(REDIS).context("run `make setup`")?;
        fs::remove_dir_all("/etc/apt/sources.list.d")?;
        fs::write("/etc/apt/sources.list", mirror.apt_source() + "\n")?;

        fs::create_dir(lab.path("app"))?;
        for (name, text) in FILES {
            fs::write(lab.path("app").join(name), text)?;
        }
        let publish = format!(
            "cd app; git init -q -b main; git add .
             git -c user.name=Lab -c user.email=lab@example.test commit -qm 'Add the app'
             git clone -q --bare -c http.receivepack=true . ../www/acme/app.git
             git remote add origin https://git.example.com/acme/app; cp -r . {HOME}/app"
        );
        prepare(lab, &publish)?;
        Ok(Self { forge: forge::private(lab, "git.example.com", LOGIN)?, mirror })
    }
}

const REDIS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/target/tools/redis");

const FILES: [(&str, &str); 3] =
    [(".gitignore", "index.html\n"), ("Makefile", MAKEFILE), ("test.py", TEST)];

const MAKEFILE: &str = "\
index.html:
\tgreeter > $@
test: index.html
\tpython3 test.py
serve: index.html
\tpython3 -m http.server --bind 127.0.0.1 3000
";

/// The database may still be starting, so the test asks until it answers.
const TEST: &str = r#"import socket, sys, time

page = open("index.html").read().strip()
for _ in range(300):
    try:
        with socket.create_connection(("db", 6379)) as db:
            db.sendall(f'SET page "{page}"\r\n'.encode())
            if db.makefile().readline() == "+OK\n":
                print("the tests passed")
                sys.exit()
    except OSError as error:
        print(error)
    time.sleep(0.1)
sys.exit("the database did not take the page")
"#;
