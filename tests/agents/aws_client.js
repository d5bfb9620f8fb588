// Stores an object through AWS's SDK for JavaScript, as a stream, and prints it as it comes back.
const { Readable } = require("node:stream");
const { S3 } = require("@aws-sdk/client-s3");

const s3 = new S3({ endpoint: process.argv[2], region: "us-east-1", forcePathStyle: true, maxAttempts: 1 });
const place = { Bucket: "lab", Key: "js/a b+c" };

(async () => {
  await s3.putObject({ ...place, Body: Readable.from([Buffer.from("from js")]), ContentLength: 7 });
  console.log(await (await s3.getObject(place)).Body.transformToString());
})();
