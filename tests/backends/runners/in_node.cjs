// `node in_node.cjs JOBS RESULTS` runs models in onnxruntime-web's WebAssembly build, as
// `elsewhere.py` asks.
const fs = require("node:fs");
const ort = require("onnxruntime-web");

const ARRAYS = {
  bool: Uint8Array,
  float16: Uint16Array,
  float32: Float32Array,
  int32: Int32Array,
  int64: BigInt64Array,
};

function decoded({ type, shape, bytes }) {
  const content = Uint8Array.from(Buffer.from(bytes, "base64")).buffer;
  return new ort.Tensor(type, new ARRAYS[type](content), shape);
}

function encoded({ type, dims, data }) {
  const bytes = Buffer.from(data.buffer, data.byteOffset, data.byteLength).toString("base64");
  return { type, shape: dims, bytes };
}

async function outcome(job) {
  const session = await ort.InferenceSession.create(fs.readFileSync(job.model));
  const runs = [];
  for (const feed of job.feeds) {
    const inputs = Object.entries(feed).map(([name, tensor]) => [name, decoded(tensor)]);
    const outputs = await session.run(Object.fromEntries(inputs));
    runs.push(session.outputNames.map((name) => encoded(outputs[name])));
  }
  await session.release();
  return runs;
}

async function main(jobs, results) {
  ort.env.wasm.numThreads = 1;
  ort.env.logLevel = "fatal";
  const outcomes = [];
  for (const job of JSON.parse(fs.readFileSync(jobs))) {
    outcomes.push(await outcome(job).catch(String));
  }
  fs.writeFileSync(results, JSON.stringify({ version: ort.env.versions.web, outcomes }));
}

main(...process.argv.slice(2));
