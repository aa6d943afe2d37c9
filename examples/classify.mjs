// Classifies a photo in JavaScript, with a colour model from `ampclas export input=image`.
//
//   npm install onnxruntime-web sharp
//   node classify.mjs shipped photo.jpg
import { readFileSync } from "node:fs";
import * as ort from "onnxruntime-web";
import sharp from "sharp";

const [folder, photo] = process.argv.slice(2);
const { classes } = JSON.parse(readFileSync(`${folder}/model.json`, "utf8"));
const session = await ort.InferenceSession.create(readFileSync(`${folder}/model.onnx`));

// As in training, the photo is turned upright, lies on white, and has no colour profile applied.
const decoded = sharp(photo, { ignoreIcc: true }).rotate().flatten({ background: "white" });
const { data, info } = await decoded.toColourspace("srgb").raw().toBuffer({ resolveWithObject: true });

const image = new ort.Tensor("uint8", data, [info.height, info.width, info.channels]);
const { scores } = await session.run({ image });
console.log(JSON.stringify(Object.fromEntries(classes.map((name, index) => [name, scores.data[index]]))));
