//! The static program that the runner puts into every sandbox.

fn main() -> std::io::Result<()> {
    outgate_guest::run()
}
