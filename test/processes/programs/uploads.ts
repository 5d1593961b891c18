// An app that keeps uploads on disk, and has only SPARE_FILES file descriptors left once it listens.
import { randomUUID } from 'node:crypto';
import { closeSync, openSync, writeFileSync } from 'node:fs';
import { devNull } from 'node:os';
import { join } from 'node:path';
import { buffer } from 'node:stream/consumers';
import { Controller, Module, Post, UseInterceptors } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import { AnyFilesInterceptor } from '@nestjs/platform-express';
import { IdempotencyModule, Idempotent } from 'nestjs-idempotency';

/** Multer's own disk storage opens many files at once, and would run out first. */
const storage = {
  _handleFile(_request, { stream }, done) {
    const path = join(process.env.FOLDER!, randomUUID());
    void buffer(stream)
      .then((bytes) => writeFileSync(path, bytes))
      .then(() => done(null, { path }), done);
  },
  _removeFile: (_request, _file, done) => done(null),
};

let runs = 0;

@Controller('things')
class Things {
  @Post()
  @UseInterceptors(AnyFilesInterceptor({ storage, limits: { parts: Infinity } }))
  @Idempotent()
  create() {
    return { run: ++runs };
  }
}

@Module({ imports: [IdempotencyModule.forRoot()], controllers: [Things] })
class Root {}

await (await NestFactory.create(Root)).listen(process.env.PORT!, '127.0.0.1');

const taken: number[] = [];
try {
  for (;;) taken.push(openSync(devNull, 'r'));
} catch {
  taken.slice(0, Number(process.env.SPARE_FILES)).forEach((descriptor) => closeSync(descriptor));
}
