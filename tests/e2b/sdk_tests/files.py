import asyncio
import io
import os

import httpx
from e2b import AsyncSandbox, FileType, InvalidArgumentException, NotFoundException

from . import IS_NEWEST, Shared, web


class Files(Shared):
    def test_what_is_written_is_read(self):
        files, blob = self.box.files, os.urandom(3_000_000)
        for path in "plain", 'deep/er/ü "q" %22+&.txt', "~/tilde", "/srv/anywhere":
            for text in "first and longer", "", "second\r\n--\r\n":
                files.write(path, text)
                self.assertEqual(files.read(path), text)
        written = files.write("blob", io.BytesIO(blob), gzip=True)
        self.assertEqual((written.name, written.path), ("blob", "/home/user/blob"))
        self.assertTrue(files.read("blob", format="bytes", gzip=True) == blob)
        self.assertTrue(b"".join(files.read("blob", format="stream")) == blob)
        many = [{"path": f'many/"{it}"\\a', "data": str(it)} for it in range(20)]
        self.assertEqual(len(files.write_files(many)), 20)
        self.assertEqual(files.read('many/"19"\\a'), "19")
        self.assertIn("Name:", files.read("/proc/self/status"))

    def test_new_files_belong_to_their_user_and_old_ones_keep_their_mode(self):
        self.box.files.write("/opt/a/b", "x")
        self.box.files.write("of-root", "x", user="root")
        self.run_command("echo old > script; chmod 750 script; ln -s script link")
        self.box.files.write("link", "new", user="user")
        said = self.run_command(
            "sudo stat -c %U:%a /opt/a /opt/a/b /root/of-root script; cat script"
        )
        self.assertEqual(said.split(), ["user:755", "user:644", "root:644", "user:750", "new"])

    def test_a_write_goes_through_links(self):
        self.run_command("mkdir ln; cd ln; echo long > a; ln a hard; ln -s /tmp/target dangling")
        self.box.files.write("ln/a", "1")
        self.box.files.write("ln/dangling", "2")
        said = self.run_command("cat ln/hard /tmp/target; stat -c %U /tmp/target; ls -A ln")
        self.assertEqual(said.split(), ["12user", "a", "dangling", "hard"])

    def test_a_folder_moves_to_another_file_system(self):
        self.box.files.write("/dev/shm/folder/a", "x")
        self.box.files.rename("/dev/shm/folder", "moved")
        self.assertEqual(self.run_command("cat moved/a; ls /dev/shm"), "x")

    def test_entries_are_described_listed_moved_and_removed(self):
        files = self.box.files
        self.assertEqual([files.make_dir("tree/a"), files.make_dir("tree/a")], [True, False])
        files.write("tree/a/file", "four")
        self.run_command("ln -s a/file tree/link; ln -s nothing tree/loose; ln -s .. tree/up")
        info = files.get_info("tree/a/../a/file")
        self.assertEqual(
            (info.path, info.type, info.size, info.mode, info.permissions, info.owner, info.group),
            ("/home/user/tree/a/file", FileType.FILE, 4, 0o644, "-rw-r--r--", "user", "user"),
        )
        self.assertEqual(files.get_info("tree/link").symlink_target, info.path)
        names = [it.name for it in files.list("tree", depth=9) if it.name != "loose"]
        self.assertEqual(names, ["a", "file", "link", "up"])
        self.assertEqual(files.list("tree")[0].type, FileType.DIR)
        self.assertEqual(files.rename("tree/a", "moved/b").path, "/home/user/moved/b")
        files.remove("tree")
        files.remove("tree")
        paths = ["tree", "moved/b/file", "moved/b/file/below"]
        self.assertEqual([files.exists(it) for it in paths], [False, True, False])

    def test_mistakes_have_their_own_errors(self):
        files = self.box.files
        for call in files.read, files.get_info, files.list, files.watch_dir:
            with self.assertRaises(NotFoundException):
                call("missing")
        for path in "/tmp", "/dev/zero", "a\0b":
            with self.assertRaises(InvalidArgumentException):
                files.read(path)
        with self.assertRaises(InvalidArgumentException):
            files.write("/tmp", "x" * 5_000_000)

    def test_no_path_leads_to_the_host(self):
        secret = os.environ["HOST_FILE"]
        self.run_command(f"ln -s {secret} escape")
        for path in secret, "../" * 9 + secret, "escape", f"/proc/self/root{secret}":
            with self.assertRaises(NotFoundException):
                self.box.files.read(path, user="root")
        self.box.files.write(secret, "changed")

    def test_an_upload_that_breaks_off_changes_nothing(self):
        def broken():
            yield b"x" * 1_000_000
            self.box.files.write("retried", "whole")
            raise OSError("the source has failed")

        self.box.files.write("precious", "kept")
        for path in "precious", "partial", "retried":
            with self.assertRaises((OSError, httpx.HTTPError)):
                web.post(self.box.upload_url(path), content=broken())
        self.wait_until(lambda: "\0write\0" not in self.run_command("cat /proc/*/cmdline; true"))
        self.assertEqual(self.box.files.read("precious"), "kept")
        self.assertEqual(self.box.files.read("retried"), "whole")
        self.assertNotRegex(self.run_command("ls -A"), "partial|upload")

    def test_a_signed_url_opens_one_file_in_one_way_for_a_while(self):
        box, other = self.box, self.create()
        upload, download = box.upload_url("signed"), box.download_url("signed", None, 600)
        self.assertEqual(web.post(upload, files={"file": ("elsewhere", "up")}).status_code, 200)
        self.assertEqual(web.get(download).text, "up")
        self.assertEqual(web.get(other.download_url("signed")).status_code, 404)
        two = [("file", ("a", "x")), ("file", ("b", "x"))]
        self.assertEqual(web.post(upload, files=two).status_code, 400)
        self.assertFalse(box.files.exists("b"))
        for refused in (
            web.get(upload),
            web.post(download, content="x"),
            web.get(download.replace("=signed", "=other")),
            web.get(download + "&username=root"),
            web.get(download.replace("expiration=", "expiration=9")),
            web.get(box.download_url("signed", None, -600)),
        ):
            self.assertEqual(refused.status_code, 401)

    def test_a_watcher_is_polled(self):
        files, seen = self.box.files, []
        files.write("watched/old", "x")
        watcher = files.watch_dir("watched", recursive=True)
        files.write("watched/old", "y")
        files.write("watched/fresh", "y")
        self.run_command("cd watched; mkdir -p a/b; touch a/b/c; mv old new; rm new")

        def has_all():
            seen.extend((it.type.value, it.name) for it in watcher.get_new_events())
            wanted = [("write", "old"), ("create", "a/b/c"), ("rename", "old"), ("remove", "new")]
            return set(wanted) <= set(seen)

        self.wait_until(has_all)
        self.assertEqual(seen[:3], [("write", "old"), ("create", "fresh"), ("write", "fresh")])
        self.assertFalse([name for _, name in seen if "outgate" in name])
        watcher.stop()
        if IS_NEWEST:
            with self.fails("metadata"):
                files.write("a", "x", metadata={"k": "v"})

    def test_a_watch_is_streamed(self):
        async def watch():
            box, events = await AsyncSandbox.connect(self.box.sandbox_id), asyncio.Queue()
            watcher = await box.files.watch_dir("/var/tmp", on_event=events.put_nowait)
            await box.files.make_dir("/var/tmp/new")
            event = await asyncio.wait_for(events.get(), 60)
            await watcher.stop()
            return event.type.value, event.name

        self.assertEqual(asyncio.run(watch()), ("create", "new"))
